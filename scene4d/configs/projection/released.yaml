# The rule of FreeOcc's released code, for comparison with published figures: surfaces come out three voxels thick.
_target_: scene4d.freeocc.projection.rules.Released
scale: 0.01 # metres, as in that code; null takes each Gaussian's largest scale
max_radius: 2 # voxels; the largest radius of the cube that a Gaussian fills
shift: 0.5 # voxels; that code has a half-voxel offset, which 0 removes
