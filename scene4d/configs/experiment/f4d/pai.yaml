# @package _global_
# The PAI-Foundation4D protocol: its 1,253 test clips, in windows of 48 timestamps that overlap by 5.
#
#   scene4d eval experiment=f4d/pai checkpoint=FILE data.root=DIR data.f4d_root=DIR
#
# Windows are chained by their shared frames. For the pose graph's ATE and for HOTA, use f4d/assembly and f4d/tracking.
defaults:
  - override /data: pai

data: {split: f4d}
validation: {window: 48, overlap: 5}
