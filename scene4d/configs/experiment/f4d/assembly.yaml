# @package _global_
# The paper's Table 6: one trajectory from 48-timestamp windows, by each way of joining them.
#
#   scene4d predict -m experiment=f4d/assembly checkpoint=FILE DATA windows_dir=WINDOWS \
#     assembly=stitch,stitch_masked,pose_graph,pose_graph_motion
#
# With windows_dir the four jobs share one pass of the model.
# DATA is data.root=DIR data.f4d_root=DIR, or another dataset with its data.split.
# Published ATE in cm, on internal clips: stitch 69.53 (Table 5), stitch_masked 65.55, pose_graph 33.11,
# pose_graph_motion 31.26.
defaults:
  - override /data: pai

data:
  split: f4d
motion_weight: 30 # the paper's, for 30 Hz. On slower data set null
gaussian_interval: 10.0
export: []
