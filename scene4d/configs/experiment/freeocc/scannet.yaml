# @package _global_
# EmbodiedOcc-ScanNet by the published protocol: Sim(3), pooled counts over every voxel, and the released projection
# rule with its half-voxel offset. Metrics that end in _default and _paper are by the other rules.
#
#   scene4d eval experiment=freeocc/scannet data.root=DIR data.sequences_dir=DIR data.scenes_file=FILE [mode=mono]
#
# Published IoU / mIoU: RGB-D 34.40 / 15.84, monocular 31.29 / 13.86.
# Substitutes: our SLAM for DROID-SLAM, and SigLIP 2 with DINOv2 for Trident on CLIP.
defaults:
  - override /data: scannet
  - override /projection: released

data:
  alignment: sim3
  cut_at_missing_pose: true # the frames that the released loader takes
