# The Argoverse 2 Sensor Dataset.
domain: driving # selects Foundation4D
split: null # one split for both training and validation; null uses the two below
train_split: train # the split for training; or a list of clips, or a .txt file with one on each line
val_split: val # the split for validation and prediction
labels_dir: null # the output of `scene4d label`
class_map: null # renames, merges or drops box classes, such as {REGULAR_VEHICLE: car, DOG: null}
# Every other key is an argument of the source.
_target_: scene4d.datamodules.driving.argoverse.source.Argoverse2
root: ??? # holds a directory of logs per split
box_range: [-75.0, -75.0, -5.0, 75.0, 75.0, 5.0] # the detection range in the vehicle frame: minimum xyz, maximum xyz
skip_missing: false # leave out the logs that lack a camera's images
cameras: null # a list of cameras, the reference camera first; null takes the seven ring cameras
