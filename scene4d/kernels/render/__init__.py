"""The Gaussian rasteriser."""
