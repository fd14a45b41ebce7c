_target_: released_parts.EveryHook
shrink: 0.5
