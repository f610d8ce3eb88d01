# Your own rig, in the layout of docs/guides/datasets.md.
domain: driving
split: null # one split for training and validation alike; null takes the two below
train_split: train
val_split: val
labels_dir: null # the output of `scene4d label`
# Every other key is an argument of the source.
_target_: scene4d.datamodules.driving.folder.source.RigFolder
root: ??? # holds rig.yaml and a folder per split
box_range: [-51.2, -51.2, -5.0, 51.2, 51.2, 3.0] # where boxes are detected: minimum xyz, maximum xyz
