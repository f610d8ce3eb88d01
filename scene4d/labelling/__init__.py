"""Dense depth, occupancy and image semantics from LiDAR scans, box tracks and image masks."""
