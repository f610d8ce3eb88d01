"""Map exports for motion planners."""
