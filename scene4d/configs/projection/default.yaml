# The paper's equations after merging the Gaussians of each voxel and widening them by its footprint. Leaves no holes.
_target_: scene4d.freeocc.projection.rules.Widened
footprint: 0.4 # the standard deviation that is added, in voxels
longest: 0.1 # a Gaussian is shrunk to at most this many voxels first
