_target_: top_k.TopK
share: 0.05
