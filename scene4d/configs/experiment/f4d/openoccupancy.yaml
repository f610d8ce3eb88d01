# @package _global_
# Fine-tune occupancy on OpenOccupancy's labels for nuScenes keyframes.
#
#   scene4d train experiment=f4d/openoccupancy data.root=DIR checkpoint=FILE trainer.devices=8
#
# The paper gives the number of steps, but not the batch size, learning rate or window.
defaults:
  - override /model: paper
  - override /tasks: occ
  - override /data: nuscenes

data: {occupancy: openoccupancy}
stage: {steps: 30000, learning_rate: 3.0e-4}
loader: {global_batch: 32}
validation: {window: 48, overlap: 5}
