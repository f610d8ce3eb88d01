# A linear warm-up, and a linear decay over the steps of each stage.
defaults:
  - cosine

decay: linear # or cosine, constant
