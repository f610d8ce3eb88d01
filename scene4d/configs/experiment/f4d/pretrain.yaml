# @package _global_
# Pretrain on public data, with the paper's first two stages: its own weights and data are not public.
#
#   scene4d train experiment=f4d/pretrain data.sources.nuscenes.root=DIR data.sources.waymo.root=DIR trainer.devices=8
#
# For every head and stage, run `scene4d label` on nuScenes, then add tasks=all data.sources.nuscenes.labels_dir=DIR.
defaults:
  - override /model: paper
  - override /tasks: geo_det
  - override /stage: all
  - override /data: nuscenes_waymo

data:
  sources:
    nuscenes: {sweeps: true}
loader: {global_batch: 64}
