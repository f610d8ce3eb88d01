"""Tests of a rig's calibration against its own data. `validation.validate_sources` runs them."""
