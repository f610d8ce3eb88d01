"""Checks of a recording against its own frames: depth scale, registration, timing and poses."""
