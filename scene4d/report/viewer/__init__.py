"""The 3D viewer of maps and predicted clips, served to a browser by viser."""
