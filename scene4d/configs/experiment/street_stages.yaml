# @package _global_
# The small model through all four stages on generated streets, in minutes on one H100.
defaults:
  - override /model: small
  - override /tasks: all
  - override /stage: all

data:
  val_scenes: 64
loader:
  batch_size: 8
stage:
  short: {steps: 2000, learning_rate: 6.0e-4, encoder_rate: 0.1}
  long: {steps: 50, learning_rate: 5.0e-5}
  gaussians: {steps: 80, learning_rate: 1.0e-3}
  joint: {steps: 60, learning_rate: 3.0e-5}
# In so short a run the dense losses dominate the pose terms at the paper's weights.
loss: {rig_rotation: 30.0, rig_translation: 200.0, ego_rotation: 400.0, ego_translation: 60.0}
augmentation: {zoom: 0.0, colour: 0.0} # no street is seen twice
validation:
  baseline: true
