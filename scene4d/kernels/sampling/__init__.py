"""Weighted bilinear lookups in several cameras, for deformable attention."""
