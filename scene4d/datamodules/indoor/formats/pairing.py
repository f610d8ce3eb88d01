"""Association of colour and depth images by their timestamps."""

import numpy as np
from jaxtyping import Float, Int64

from scene4d.io.trajectory import MAX_DUPLICATE_FRACTION, find_nearest_times

PAIRING_TOLERANCE = 0.04  # seconds between a colour image and its depth


def pair_by_time(
    colour_times: Float[np.ndarray, " n"], depth_times: Float[np.ndarray, " m"], tolerance: float
) -> Int64[np.ndarray, " n"]:
    """Return the index of the depth image that belongs to each colour image, or -1. Times may be in any order.

    A colour image takes the nearest depth within `tolerance`, unless that is clearly another colour image's: at
    least twice as far from this one, and by more than half of `PAIRING_TOLERANCE`.
    """
    order = np.argsort(depth_times, kind="stable")
    nearest = find_nearest_times(depth_times[order], colour_times, tolerance)
    is_paired = nearest >= 0
    depth_indices = order[nearest[is_paired]]
    delays = np.abs(depth_times[depth_indices] - colour_times[is_paired])
    shortest_delays = np.full(len(depth_times), np.inf)
    np.minimum.at(shortest_delays, depth_indices, delays)
    max_delays = np.maximum(2 * shortest_delays, shortest_delays + PAIRING_TOLERANCE / 2)
    pairs = np.full(len(colour_times), -1)
    pairs[is_paired] = np.where(delays <= max_delays[depth_indices], depth_indices, -1)
    return pairs


def has_distinct_times(times: Float[np.ndarray, " n"]) -> bool:
    """Return whether the timestamps are fine enough to tell the images apart."""
    return len(times) - len(np.unique(times)) <= MAX_DUPLICATE_FRACTION * len(times)
