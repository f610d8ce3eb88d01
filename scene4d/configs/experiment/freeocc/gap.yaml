# @package _global_
# The paper's Table VII: the gain from ground-truth poses and from a closed-set segmenter, on ScanNet with depth.
#
#   scene4d eval -m experiment=freeocc/gap DATA slam=default,given
#   scene4d eval -m experiment=freeocc/gap DATA slam=default,given semantics=labels "semantics.labels_dir=DIR/{scene}"
#
# DATA is as for freeocc/scannet. semantics.rename maps the segmenter's classes to the benchmark's eleven.
# Published IoU / mIoU: 34.40 / 15.84; those poses 45.06 / 21.34; closed set (DVEFormer) mIoU 20.42; both 45.03 / 27.39.
# Substitutes: slam=default for DROID-SLAM, and semantics=default for Trident on CLIP.
defaults:
  - freeocc/scannet
