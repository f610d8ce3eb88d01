# @package _global_
# Fine-tune detection on nuScenes keyframes.
#
#   scene4d train experiment=f4d/nuscenes_detection data.root=DIR checkpoint=FILE trainer.devices=8
#
# The steps, batch and learning rate are the paper's; it does not give the window.
defaults:
  - override /model: paper
  - override /tasks: det
  - override /data: nuscenes

stage: {steps: 10000, learning_rate: 4.5e-4}
loader: {global_batch: 32}
validation: {window: 48, overlap: 5}
