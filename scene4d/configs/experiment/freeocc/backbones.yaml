# @package _global_
# The paper's Table VI, SLAM rows: monocular ScanNet.
#
#   scene4d eval experiment=freeocc/backbones DATA slam=droid "slam.reconstruction_path=DIR/{scene}.pth"
#   scene4d eval experiment=freeocc/backbones DATA slam=mast3r "slam.trajectory_file=DIR/{scene}.txt"
#   scene4d eval experiment=freeocc/backbones DATA slam=foundation4d slam.predictor.checkpoint=FILE
#   scene4d eval experiment=freeocc/backbones DATA slam=default
#
# DATA is as for freeocc/scannet.
# Published IoU / mIoU: DROID-SLAM 31.29 / 13.86, MASt3R-SLAM 33.80 / 15.66, VGGT-SLAM 33.09 / 15.90.
# Substitutes: slam=foundation4d for VGGT-SLAM, slam=default for DROID-SLAM, semantics=default for Trident on CLIP.
defaults:
  - freeocc/scannet

mode: mono
