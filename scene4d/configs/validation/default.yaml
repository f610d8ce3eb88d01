# @package _global_
poses: predicted # or reference: what places the cameras for rendering
tracks: predicted # or reference: what moves the actors for rendering
rig: reference # the known calibration, or predicted: the rig head's
validation:
  window: null # timestamps; null takes the length that the model last trained on
  overlap: 1 # timestamps shared by consecutive windows
  lpips: null # alex or vgg adds LPIPS to the metrics
  baseline: false # also score a baseline that ignores the images, fitted on the training split
