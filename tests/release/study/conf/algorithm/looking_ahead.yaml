_target_: released_parts.LookingAhead
