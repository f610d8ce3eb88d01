# The Waymo Open Dataset: v2 Parquet or v1 TFRecord.
domain: driving # selects Foundation4D
split: null # one split for both training and validation; null uses the two below
train_split: training # the split for training; or a list of clips, or a .txt file with one on each line
val_split: validation # the split for validation and prediction
labels_dir: null # the output of `scene4d label`
class_map: null # renames, merges or drops box classes, such as {vehicle: car, cyclist: null}
# Every other key is an argument of the source.
_target_: scene4d.datamodules.driving.waymo.source.Waymo
root: ??? # holds a directory per split, with v2's camera_image/, lidar/ ... or v1's *.tfrecord
skip_missing: false # leave out the v2 segments that lack a component
cameras: null # a list of cameras, the reference camera first; null takes all five
