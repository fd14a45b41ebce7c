_target_: my_parts.Tumours
target: target
positive: 0  # malignant
