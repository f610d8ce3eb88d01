# KITTI raw, as its synced and rectified archives unpack. See docs/guides/kitti.md.
domain: driving
split: null # one split for training and validation alike; null takes the two below
train_split: train # train, val (the Eigen split's test drives), all, or a list of drives
val_split: val # likewise
labels_dir: null # the output of `scene4d label`
class_map: null # renames, merges or drops box classes, such as {cyclist: bicycle, tram: null}
# Every other key is an argument of the source.
_target_: scene4d.datamodules.driving.kitti.source.Kitti
root: ??? # holds the date directories, such as 2011_09_26
cameras: [image_02] # image_02 (left), image_03 (right) or both
classes: # the tracklet types of each box class; null drops a class
  car: [Car, Van]
  truck: [Truck]
  pedestrian: [Pedestrian, Person (sitting)]
  cyclist: [Cyclist]
  tram: [Tram]
box_range: [0.0, -25.0, -3.0, 55.0, 25.0, 5.0] # where boxes are detected: minimum xyz, maximum xyz
splits_dir: null # holds <split>_files.txt, lists of frames such as the Eigen split's
depth_dir: null # the depth benchmark's annotated maps; they replace the projected scans
