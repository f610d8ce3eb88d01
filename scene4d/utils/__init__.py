"""Errors, devices, threads, signals, validation and JIT compilation. Imports no other scene4d package."""
