_target_: my_parts.RootWeighted
