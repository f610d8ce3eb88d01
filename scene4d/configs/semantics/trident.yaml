# Trident with SAM refinement. Slow without a GPU. The paper's encoders are
# semantics.model=openai/clip-vit-base-patch16 and semantics.dino=timm/vit_base_patch16_224.dino.
_target_: scene4d.freeocc.semantics.trident.Trident
model: google/siglip2-base-patch16-224 # any CLIP or fixed-resolution SigLIP: a Hugging Face id or a directory
dino: timm/vit_small_patch14_reg4_dinov2.lvd142m # any timm ViT: a Hugging Face id or a directory
sam: facebook/sam-vit-base # any SAM: a Hugging Face id or a directory
templates: ["{} close-up"] # prompt templates; {} stands for a class name
patches: 588 # patches per image
window: 14 # patches a side of each sliding window
stride: 7 # patches between windows
segments: 400 # superpixels per image
refine: true # prompt SAM's decoder with the coarse regions
novelty: 0.35 # segment a keyframe if this fraction of its surface has no comparable view yet; 0 segments all
