_target_: released_parts.ByErrors
proximal: 0.3
