_target_: my_parts.WithBrier
