"""The pixel values of 16-bit depth PNGs in KITTI's encoding: 256 units per metre, and 0 where there is no depth."""

import numpy as np
from jaxtyping import Float, Float32, UInt16

DEPTH_UNITS_PER_METRE = 256


def encode_depth(depth: Float[np.ndarray, "*pixels"]) -> UInt16[np.ndarray, "*pixels"]:
    """Quantise `depth` in metres. A value that is negative, NaN, or 256 m and more becomes 0."""
    units = np.round(depth * DEPTH_UNITS_PER_METRE)
    return np.where((units > 0) & (units < 2**16), units, 0).astype(np.uint16)


def decode_depth(depth_uint16: UInt16[np.ndarray, "*pixels"]) -> Float32[np.ndarray, "*pixels"]:
    """Return the depth in metres."""
    return depth_uint16.astype(np.float32) / DEPTH_UNITS_PER_METRE
