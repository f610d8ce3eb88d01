# Per-pixel features saved by another model, one .npy [height, width, channels] per frame, numbered like its image.
_target_: scene4d.freeocc.semantics.saved.SavedFeatures
features_dir: ??? # the directory of the .npy files
model: null # the CLIP or SigLIP model in whose text space the features are
text_file: null # instead of model: an .npz file with one vector per class name
templates: ["a photo of a {}."] # with model: prompt templates; {} stands for a class name
segments: 200 # superpixels per image
