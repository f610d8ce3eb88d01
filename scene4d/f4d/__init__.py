"""Foundation4D: multi-camera driving video to depth, poses, boxes, occupancy and Gaussians."""
