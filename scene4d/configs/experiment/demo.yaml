# @package _global_
# The tiny model for a couple of minutes on the CPU, beside a baseline that ignores the images.
defaults:
  - override /model: tiny
  - override /tasks: geo

data: {val_scenes: 4}
stage: {steps: 600, learning_rate: 2.0e-3, encoder_rate: 1.0, window: 2}
augmentation: {zoom: 0.0, colour: 0.0}
validation: {baseline: true}
