# Lyft Level 5 Perception, as Kaggle's or Lyft's archives unpack.
domain: driving # selects Foundation4D
split: null # one split for both training and validation, such as trainval; null uses the two below
train_split: train # the split for training; or a list of clips, or a .txt file with one on each line
val_split: val # the split for validation and prediction: every sixth annotated scene
labels_dir: null # the output of `scene4d label`
class_map: null # renames, merges or drops box classes, such as {bus: truck, animal: null}
# Every other key is an argument of the source.
_target_: scene4d.datamodules.driving.lyft.Lyft
root: ??? # holds train_data/, train_images/ and train_lidar/, or v1.01-train/
box_range: [-80.0, -80.0, -5.0, 80.0, 80.0, 3.0] # the detection range in the vehicle frame: minimum xyz, maximum xyz
skip_missing: false # leave out the scenes whose sensor files have not been unpacked
cameras: null # a list of cameras, the reference camera first; null takes all but CAM_FRONT_ZOOMED
