# @package _global_
# The paper's Table 9: one checkpoint, shown windows of more and more timestamps.
#
#   scene4d predict -m experiment=f4d/temporal_context checkpoint=FILE DATA window=2,8,16,32,48
#
# DATA is data.root=DIR data.f4d_root=DIR, or another dataset with its data.split.
# Published mAP in percent, on internal clips: 37.0, 42.1, 44.9, 47.0, 47.6. HOTA gains 6.89 from 2 to 32.
defaults:
  - override /data: pai

data:
  split: f4d
overlap: 1 # so that windows of two fit
poses: reference
gaussian_interval: 10.0
score: false
export: []
