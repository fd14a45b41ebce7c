_target_: my_parts.WithMisses
