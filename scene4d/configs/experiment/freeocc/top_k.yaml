# @package _global_
# The paper's Table VIII: mIoU over ReplicaOcc's top K classes. The paper ranks classes by frequency and its code by
# score, so both are reported.
#
#   scene4d eval experiment=freeocc/top_k data.root=DIR
#
# Published for K = 10, 20, 30, 40: 31.06, 23.02, 16.57, 12.01.
# Substitutes: our SLAM for DROID-SLAM, and SigLIP 2 with DINOv2 for Trident on CLIP.
defaults:
  - freeocc/replica

data:
  top_k: [10, 20, 30, 40]
