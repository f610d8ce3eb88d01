# PhysicalAI-Autonomous-Vehicles. data.split=f4d is the PAI-Foundation4D benchmark.
domain: driving # selects Foundation4D
split: null # one split for both training and validation; null uses the two below
train_split: train # the split for training; or a list of clips, or a .txt file with one on each line
val_split: val # the split for validation and prediction
labels_dir: null # the output of `scene4d label`
class_map: null # renames, merges or drops box classes, such as {automobile: car, animal: null}
# Every other key is an argument of the source.
_target_: scene4d.datamodules.driving.pai.source.PhysicalAI
root: ??? # a copy of the dataset's repository, with any of its chunks
f4d_root: null # a copy of the PAI-Foundation4D repository, for the split f4d
cameras: # the cameras to read, the reference camera first
  - camera_front_wide_120fov
  - camera_cross_right_120fov
  - camera_rear_right_70fov
  - camera_rear_left_70fov
  - camera_cross_left_120fov
  - camera_front_tele_30fov
