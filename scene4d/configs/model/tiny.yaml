# Random weights and no download: for the CPU, the demo and tests.
defaults:
  - small

image_size: [56, 112]
encoder_options: {embed_dim: 64, depth: 2, num_heads: 2, img_size: 112, init_values: 0.3}
pretrained: false
layers: 2
heads: 2
pose_width: 64
pose_blocks: 1
dpt_width: 16
decoder_width: 32
queries: 100
detection_layers: 2
denoising_groups: 1
bev_layers: 1
cubemap_size: 8
