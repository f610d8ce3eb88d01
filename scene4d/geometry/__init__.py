"""Poses, cameras, boxes and grids. Metres, seconds, radians; OpenCV camera axes; wxyz quaternions."""
