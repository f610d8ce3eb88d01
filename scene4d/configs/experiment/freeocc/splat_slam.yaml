# @package _global_
# The paper's comparison with 3DGS-SLAM systems: any system's Gaussians under one alignment and one projection.
#
#   scene4d eval -m experiment=freeocc/splat_slam data.root=DIR "data.saved_dir=choice(RUNS_A,RUNS_B)" [data=scannet]
#
# Each RUNS/<scene>/ holds gaussians.ply and a TUM trajectory.txt; `scene4d map` writes ours.
# Published IoU over both benchmarks, monocular then RGB-D: FreeOcc 39.34, 45.24; the best other system 22.34
# (DROID-Splat), 29.37.
defaults:
  - freeocc/replica
  - override /semantics: none

data:
  saved_dir: ???
projection:
  scale: null
