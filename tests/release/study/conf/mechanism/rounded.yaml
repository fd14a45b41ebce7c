_target_: released_parts.Rounded
decimals: 6
