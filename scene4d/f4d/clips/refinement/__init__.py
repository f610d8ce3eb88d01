"""Refinement of a predicted trajectory by bundle adjustment, with the predicted depth as the metric prior."""
