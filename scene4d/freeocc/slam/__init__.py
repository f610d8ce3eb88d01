"""Layer 1: camera poses and keyframes. `system.KeyframeSlam` is the default back end."""
