_target_: my_parts.Tightening
