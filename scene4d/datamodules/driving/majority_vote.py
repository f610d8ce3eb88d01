"""The majority label of each group, such as the points in a voxel."""

import numpy as np
from jaxtyping import Int64, Integer, UInt8

_LABEL_COUNT = 256


def compute_majority_label(
    group_ids: Int64[np.ndarray, "n"], labels: Integer[np.ndarray, "n"]
) -> tuple[Int64[np.ndarray, "k"], UInt8[np.ndarray, "k"]]:
    """Return the sorted distinct `group_ids` and each one's most frequent label (0 to 255; the lowest in a tie)."""
    keys, vote_counts = np.unique(group_ids * _LABEL_COUNT + labels, return_counts=True)
    keys = keys[np.lexsort((-vote_counts, keys // _LABEL_COUNT))]
    is_first_of_group = np.diff(keys // _LABEL_COUNT, prepend=-1) > 0
    majority_keys = keys[is_first_of_group]
    return majority_keys // _LABEL_COUNT, (majority_keys % _LABEL_COUNT).astype(np.uint8)
