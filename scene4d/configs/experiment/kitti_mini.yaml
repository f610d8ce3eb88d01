# @package _global_
# The small model on four KITTI drives, scored with the left camera on two others.
#
#   scene4d train experiment=kitti_mini data.root=DIR
defaults:
  - override /model: small
  - override /tasks: geo_det
  - override /data: kitti

data:
  train_split: [2011_09_26_drive_0001, 2011_09_26_drive_0005, 2011_09_26_drive_0020, 2011_09_26_drive_0027]
  val_split: [2011_09_26_drive_0002, 2011_09_26_drive_0052]
  train_options: {cameras: [image_02, image_03]}
  classes: {truck: null, pedestrian: null, cyclist: null, tram: null}
model:
  image_size: [196, 616]
  semantics: false
  queries: 100
  encoder_taps: 1
  time_embedding: true
  matching_levels: 2
  depth_parametrisation: ground
  image_skip: true
  image_queries: 50
  radial_heading: true
  ego_motion: true
loader:
  batch_size: 8
stage: {steps: 3000, learning_rate: 4.0e-4, encoder_rate: 0.02, weight_decay: 0.05}
loss: {log_depth: 4.0, ego_rotation: 400.0, ego_translation: 60.0}
task_weights: {det: 0.2}
augmentation: {zoom: 0.5, zoom_out: 0.3, colour: 0.3, saturation: 0.4, flip: 0.5, cameras: 1}
