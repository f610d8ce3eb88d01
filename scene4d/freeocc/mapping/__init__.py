"""Layer 2: keyframes, the Gaussians anchored to them, and their updates when the scene changes."""
