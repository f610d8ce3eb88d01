# DDAD, or another scene dataset in DGP's format.
domain: driving # selects Foundation4D
split: null # one split for both training and validation; null uses the two below
train_split: train # the split for training; or a list of clips, or a .txt file with one on each line
val_split: val # the split for validation and prediction
labels_dir: null # the output of `scene4d label`
class_map: null # renames, merges or drops box classes, such as {Car: car, Person: pedestrian, Train: null}
# Every other key is an argument of the source.
_target_: scene4d.datamodules.driving.ddad.source.Ddad
root: ??? # ddad.json or scene_dataset*.json, or the directory that holds it
box_range: [-51.2, -51.2, -5.0, 51.2, 51.2, 3.0] # the detection range in the vehicle frame: minimum xyz, maximum xyz
cameras: null # a list of cameras, the reference camera first; null takes each scene's cameras
