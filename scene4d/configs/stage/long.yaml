# Stage 2: longer windows, with the encoder frozen.
defaults:
  - short

name: long
steps: 45000
encoder_rate: 0
window: 8
max_stride: 0.534
