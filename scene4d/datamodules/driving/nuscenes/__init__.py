"""nuScenes, with lidarseg, OpenOccupancy and Occ3D."""
