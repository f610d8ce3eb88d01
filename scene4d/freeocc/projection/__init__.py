"""Layer 4: Gaussians to voxels that are occupied, free or unknown."""
