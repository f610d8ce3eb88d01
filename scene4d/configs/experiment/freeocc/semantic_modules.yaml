# @package _global_
# The paper's Table VI, semantic rows: monocular ScanNet.
#
#   scene4d eval experiment=freeocc/semantic_modules DATA semantics=trident \
#     semantics.model=openai/clip-vit-base-patch16 semantics.dino=timm/vit_base_patch16_224.dino
#   scene4d eval experiment=freeocc/semantic_modules DATA semantics=features \
#     "semantics.features_dir=DIR/{scene}" semantics.text_file=FILE
#   scene4d eval -m experiment=freeocc/semantic_modules DATA semantics=default,trident
#
# DATA is as for freeocc/scannet. The second command takes features saved by SEEM or DINOv2.
# Published mIoU: Trident 13.86, SEEM 8.35, DINOv2 8.18.
# Substitutes: our SLAM for DROID-SLAM, and in the third command SigLIP 2 with DINOv2 for CLIP with DINO.
defaults:
  - freeocc/scannet

mode: mono
