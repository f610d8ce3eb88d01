# DINOv2 ViT-S/14: minutes on one GPU.
defaults:
  - paper

image_size: [168, 280]
encoder: vit_small_patch14_reg4_dinov2.lvd142m
layers: 4
heads: 6
layer_scale: 0.3
pose_width: 256
pose_blocks: 2
pose_passes: 2
dpt_width: 64
decoder_width: 192
queries: 400
detection_layers: 4
denoising_groups: 3
bev_layers: 2
cubemap_size: 32
lpips_weight: 0.0
recompute: false
