"""Gaussian-to-voxel aggregation."""
