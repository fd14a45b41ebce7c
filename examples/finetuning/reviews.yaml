# Does fine-tuning beat a frozen encoder? Both use one base, and the same sample of the rows of
# Kaggle's "Women's E-Commerce Clothing Reviews". It needs fl-dp[finetuning,encoders]. Run it with:
#   python -m fl_dp examples/finetuning/reviews.yaml dataset.path=reviews.csv
dataset:
  name: table
  path: reviews.csv
  target: Recommended IND
  text: [Review Text]
  features: []  # no other column
  train_rows: 6400
  validation_fraction: 0.0625
  test_rows: 1200
encoder.name: sentence-transformers/all-MiniLM-L6-v2
nodes: 2
epsilon: 8

methods:
  - name: Frozen
    encoder: pretrained
  - name: Adapters
    encoder: tokens
    encoder.length: 64
    model: custom
    model._target_: adapted.Adapted
    model.base: sentence-transformers/all-MiniLM-L6-v2
    rounds: 2
    training: {optimizer: adam, lr: 0.01, batch_size: 256, local_steps: 8}
    privacy.clip_norm: 4
    calibration: none  # which would score every training row once more
