"""Driving, indoor and generated data, converted to one sample type per domain."""
