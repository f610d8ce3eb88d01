"""Track initiation from chains of boxes, for objects that are too fast for the Kalman filter's velocity prior."""

import numpy as np
from jaxtyping import Bool, Float64, Int64

from scene4d.tracking.kalman import KalmanStates, RowIndices

MIN_CHAIN_LENGTH = 4  # two boxes give the velocity, and two confirm it: false detections often line up in threes
_GATE_STDS = 2.0
_HEADING_TOLERANCE_RAD = 0.1
_SPEED_RANGE = (2.0, 6.0)  # in multiples of the prior speed; frame-by-frame association links slower objects


def find_fast_chains(
    states: KalmanStates,
    labels: Int64[np.ndarray, "n"],
    yaw: Float64[np.ndarray, "n"],
    prior_speed: Float64[np.ndarray, "n"],
    is_candidate: Bool[np.ndarray, "n"],
    rows_by_frame: list[RowIndices],
) -> list[list[int]]:
    """Return disjoint chains of candidate rows, in consecutive frames, that move steadily along their heading."""
    is_free = is_candidate.copy()
    positions = states.measurements[:, :2]
    position_std = np.sqrt(np.trace(states.position_covariance, axis1=1, axis2=2) / 2)

    def get_free_rows(frame_index: int, label: int) -> RowIndices:
        rows = rows_by_frame[frame_index]
        return rows[is_free[rows] & (labels[rows] == label)]

    def find_second_rows(row: int, frame_index: int) -> RowIndices:
        """Return the rows of `frame_index` that lie along the heading of `row`, the nearest first."""
        rows = get_free_rows(frame_index, labels[row])
        offsets = positions[rows] - positions[row]
        longitudinal = np.abs(offsets @ [np.cos(yaw[row]), np.sin(yaw[row])])
        lateral = np.abs(offsets @ [-np.sin(yaw[row]), np.cos(yaw[row])])
        prior_distance = prior_speed[row] * (states.times[rows] - states.times[row])
        is_fast = (longitudinal > _SPEED_RANGE[0] * prior_distance) & (longitudinal < _SPEED_RANGE[1] * prior_distance)
        is_aligned = lateral < _GATE_STDS * 2**0.5 * position_std[row] + _HEADING_TOLERANCE_RAD * longitudinal
        is_plausible = is_fast & is_aligned
        return rows[is_plausible][longitudinal[is_plausible].argsort()]

    def extend_chain(chain: list[int], frame_index: int) -> list[int]:
        """From `frame_index` on, append the row nearest to the extrapolated position while it is in the gate."""
        for index in range(frame_index, len(rows_by_frame)):
            previous, last = chain[-2:]
            rows = get_free_rows(index, labels[last])
            velocity = (positions[last] - positions[previous]) / (states.times[last] - states.times[previous])
            predicted = positions[last] + velocity * (states.times[rows, None] - states.times[last])
            distances = np.linalg.norm(positions[rows] - predicted, axis=1)
            # The residual x2 - 2 x1 + x0 has six times the variance of one position.
            if not (distances < _GATE_STDS * 6**0.5 * position_std[last]).any():
                break
            chain.append(int(rows[distances.argmin()]))
        return chain

    chains = []
    for frame_index, rows in enumerate(rows_by_frame[: 1 - MIN_CHAIN_LENGTH]):
        for row in rows[is_free[rows]].tolist():
            second_rows = find_second_rows(row, frame_index + 1).tolist()
            options = [extend_chain([row, second_row], frame_index + 2) for second_row in second_rows]
            chain = max(options, key=len, default=[])
            if len(chain) >= MIN_CHAIN_LENGTH:
                is_free[chain] = False
                chains.append(chain)
    return chains
