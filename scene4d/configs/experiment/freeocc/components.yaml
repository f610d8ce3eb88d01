# @package _global_
# The paper's Table V: the anchored update and the ray-aligned initialisation.
#
#   scene4d eval -m experiment=freeocc/components data.root=DIR mode=mono,rgbd \
#     mapper.update.anchored=false,true mapper.elongation=1,3 [data=scannet]
#
# Published IoU / mIoU / frames a second over both benchmarks, monocular then RGB-D:
#   anchored=false elongation=1   19.88 / 10.53 / 10.7   27.98 / 11.20 / 8.8
#   anchored=true  elongation=1   31.20 / 12.06 / 26.8   40.18 / 16.03 / 25.0
#   anchored=true  elongation=3   39.05 / 15.40 / 25.3   45.03 / 18.37 / 24.6
# Substitutes: our SLAM for DROID-SLAM, and SigLIP 2 with DINOv2 for Trident on CLIP.
defaults:
  - freeocc/replica

mapper:
  update: {steps: 20, shrink: 1} # as in the released code
projection:
  scale: null # so that the Gaussians' shapes count
