_target_: released_parts.Growing
