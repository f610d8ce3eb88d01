# @package _global_
# FreeOcc's settings, shared by map and eval.
mode: rgbd # rgbd, or mono: poses and depth from colour alone, at an arbitrary scale
device: auto # for the networks and kernels: auto, cpu, cuda or cuda:N
mapper:
  spacing: 0.02 # metres; at most one Gaussian lies in each voxel of this size
  elongation: 3.0 # the paper's gamma: a new Gaussian's length along its ray over its width; 1 disables it
  pixels: 81920 # depths kept per keyframe
  max_depth: 8.0 # metres; farther depth creates no Gaussians
  novelty: 0.01 # the fraction of a frame's depth that must be new for it to be stored whole
  read_only: false # true only localises the recording in the saved map=, and adds nothing to it
  update:
    _target_: scene4d.freeocc.mapping.gaussian_optimiser.AnchoredUpdate
    steps: 2 # of Adam on colour and depth; 0 disables it
    every: 10 # keyframes between two updates
    shrink: 2 # the factor by which a keyframe is downscaled for rendering
    depth_weight: 1.0 # the paper's beta: the weight of the depth loss
    anchored: true # false optimises the centres too
