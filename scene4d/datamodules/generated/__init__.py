"""Seeded, ray-cast scenes with exact ground truth."""
