# @package _global_
# The paper's Tables 10 and 11: the tracker's steps, and true against predicted poses.
#
#   scene4d predict -m experiment=f4d/tracking checkpoint=FILE DATA windows_dir=WINDOWS \
#     tracker=velocity,filtered,full
#   scene4d predict -m experiment=f4d/tracking checkpoint=FILE DATA poses=reference,predicted
#
# DATA is data.root=DIR data.f4d_root=DIR, or another dataset with its data.split.
# Published HOTA in percent, on internal clips: velocity 41.4, filtered 42.1, full 43.6; with predicted poses 40.5.
defaults:
  - override /data: pai

data:
  split: f4d
poses: reference
gaussian_interval: 10.0
score: false
export: []
