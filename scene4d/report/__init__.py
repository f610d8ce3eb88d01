"""Figures, `report.html`, result tables and the 3D viewer."""
