"""Decoders from shared features to poses, dense geometry, boxes, occupancy and Gaussians."""
