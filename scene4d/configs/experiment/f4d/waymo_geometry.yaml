# @package _global_
# Fine-tune depth and poses on Waymo.
#
#   scene4d train experiment=f4d/waymo_geometry data.root=DIR checkpoint=FILE trainer.devices=8
#
# The paper gives the number of steps, but not the batch size, learning rate or window.
defaults:
  - override /model: paper
  - override /tasks: geo
  - override /data: waymo

stage: {steps: 20000, learning_rate: 1.0e-4}
loader: {global_batch: 32}
validation: {window: 48, overlap: 5}
