# Point cloud episodes with related images, as Supervisely exports them.
domain: driving # selects Foundation4D
split: null # one split for both training and validation; null uses the two below
train_split: all # the split for training; or a list of clips, or a .txt file with one on each line
val_split: all # the split for validation and prediction
class_map: null # renames, merges or drops box classes, such as {Car: car, Van: car, Train: null}
# Every other key is an argument of the source.
_target_: scene4d.datamodules.driving.supervisely.source.SuperviselyEpisodes
root: ??? # holds meta.json and a directory per episode
box_range: [-51.2, -51.2, -5.0, 51.2, 51.2, 3.0] # the detection range in the vehicle frame: minimum xyz, maximum xyz
frame_rate: null # frames per second; null takes the images' timestamps, or 10 without them
cameras: null # a list of cameras, the reference camera first; null takes each episode's cameras
