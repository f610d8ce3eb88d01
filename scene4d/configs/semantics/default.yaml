# SigLIP 2 embeddings for superpixels, pooled by DINOv2. The weights (1.6 GB) are downloaded once.
_target_: scene4d.freeocc.semantics.pooled.PooledSemantics
model: google/siglip2-base-patch16-224 # any CLIP or fixed-resolution SigLIP: a Hugging Face id or a directory
dino: timm/vit_small_patch14_reg4_dinov2.lvd142m # any timm ViT: a Hugging Face id or a directory
templates: ["{} close-up"] # prompt templates; {} stands for a class name
zoom: 3.0 # the image's area, in tiles of the model's training resolution
segments: 400 # superpixels per image
novelty: 0.35 # segment a keyframe if this fraction of its surface has no comparable view yet; 0 segments all
