# The paper's baseline: each box is extrapolated at its own velocity, without a filter or smoothing.
defaults:
  - filtered
  - _self_

kalman: false
