"""Whole clips: prediction in overlapping windows, their assembly into one world, fusion, rendering and export."""
