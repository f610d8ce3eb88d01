# @package _global_
# Fine-tune depth and poses on nuScenes, with the sweeps between its keyframes.
#
#   scene4d train experiment=f4d/nuscenes_geometry data.root=DIR checkpoint=FILE trainer.devices=8
#
# The paper gives the number of steps, but not the batch size, learning rate or window.
defaults:
  - override /model: paper
  - override /tasks: geo
  - override /data: nuscenes

data: {sweeps: true}
stage: {steps: 20000, learning_rate: 1.0e-4, max_stride: 0.534}
loader: {global_batch: 32}
validation: {window: 48, overlap: 5}
