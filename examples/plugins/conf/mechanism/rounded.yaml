_target_: my_parts.Rounded
decimals: 2
