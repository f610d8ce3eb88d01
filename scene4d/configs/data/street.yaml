# Generated streets; nothing to download.
domain: driving # selects Foundation4D
split: null # one split for both training and validation; null uses the two below
train_split: train # the split for training; or a list of clips, or a .txt file with one on each line
val_split: val # the split for validation and prediction
labels_dir: null # take dense depth from the output of `scene4d label`
class_map: null # renames, merges or drops box classes, such as {car: vehicle}
# Every other key is an argument of the source.
_target_: scene4d.datamodules.generated.street.Streets
train_scenes: 100000 # scenes in the training split
val_scenes: 16 # scenes in the validation split
frames: 27 # per scene, at 10 Hz
lens: pinhole # pinhole or ftheta
seed: 0 # of the scene generator
cameras: null # a list of cameras, the reference camera first; null takes all six
