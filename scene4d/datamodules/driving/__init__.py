"""Readers of driving datasets, and the sampling of windows from them."""
