# DINOv2 ViT-L/14 at 1036 px with 16 aggregator layers.
image_size: [1036, 1036] # height, width; multiples of 28
image_fit: stretch # for an image of another aspect ratio; crop and pad keep the ratio
encoder: vit_large_patch14_reg4_dinov2.lvd142m # a timm model with 14 px patches
encoder_options: null # architecture arguments of timm.create_model
pretrained: true # download the encoder's weights by name
encoder_file: null # or read them from this file
layers: 16 # of the aggregator; each is an image block and a view or time block
heads: 16 # attention heads of the aggregator
layer_scale: 0.01 # the initial LayerScale of the aggregator
pose_width: 2048 # channels of the pose heads
pose_blocks: 4 # transformer blocks in each pose head
pose_passes: 4 # refinement passes of each pose head
dpt_width: 256 # channels of the dense decoders
decoder_width: 256 # channels of the feature pyramid and of the detection and occupancy decoders
queries: 900 # learned object queries
detection_layers: 6 # decoder layers of the detection head
bev_layers: 3 # decoder layers of the occupancy head
cubemap_size: 256 # texels along a face of the sky
lpips_weight: 0.2 # needs VGG's weights
recompute: true # activation checkpointing
compile: auto # torch.compile; auto compiles on a GPU, for large images; or true, false
cuda_graph: false # replay the training step from a CUDA graph; auto does so for small images, and true always

# The paper's ablations
cross_attention: factorised # or global
pose_layout: rig_ego # or per_image
semantics: true # the image semantics head
deformable: true # false samples each query's reference point only
denoising_groups: 5 # groups of denoising queries
detection_2d: true # the auxiliary 2D head
lifting: deformable # or lss

# Not in the paper; docs/reference/foundation4d.md describes them
encoder_taps: 0 # intermediate encoder blocks whose outputs are added to its features
time_embedding: false # give attention over time the order and spacing of the frames
matching_levels: 2 # pyramid levels of block matching, up to 4; each doubles the search range
depth_parametrisation: direct # or focal, ground
image_skip: false # the depth decoder's last layers also read the image
image_queries: 0 # further object queries, proposed by the 2D head
radial_heading: false # predict each box's yaw relative to the line of sight
ego_motion: false # detection and occupancy use the predicted ego motion; needs the task geo
