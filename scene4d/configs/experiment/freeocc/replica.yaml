# @package _global_
# ReplicaOcc by the published protocol: Sim(3), pooled counts, all 101 prompts, the shared eight classes, and the
# released projection rule with its half-voxel offset. Metrics that end in _default and _paper are by the other rules.
#
#   scene4d eval experiment=freeocc/replica data.root=DIR [mode=mono]
#
# Published IoU / mIoU: RGB-D 55.65 / 20.90, monocular 46.81 / 16.93.
# Substitutes: our SLAM for DROID-SLAM, and SigLIP 2 with DINOv2 for Trident on CLIP.
defaults:
  - override /data: replica
  - override /projection: released

data:
  alignment: sim3
  cut_at_missing_pose: true # the frames that the released loader takes
