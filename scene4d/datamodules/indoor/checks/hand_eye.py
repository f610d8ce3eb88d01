"""Hand-eye calibration: the camera's mount on the body whose poses a recording stores."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Float64
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from scene4d.datamodules.indoor.checks.frame_pairs import ObservedMotion

_TRANSLATION_PRIOR = 0.003  # per metre; keeps at zero what the motion leaves free, such as a wheeled robot's height


def fit_mount(
    body_motions: Float[np.ndarray, "n 4 4"], camera_motions: Sequence[ObservedMotion]
) -> Float64[np.ndarray, "4 4"]:
    """Solve A X = X B for X = `body_from_camera`.

    Args:
        body_motions: A, each pair's `target_from_source` between body frames.
        camera_motions: B, the same pairs' motion as the images show it, with depth.
    """
    observed = np.array([motion.target_from_source for motion in camera_motions])
    point_indices = [np.linspace(0, len(motion.depths) - 1, 12).astype(int) for motion in camera_motions]
    source_points = np.array([motion.source_points[i] for motion, i in zip(camera_motions, point_indices, strict=True)])
    target_points = np.array([motion.target_points[i] for motion, i in zip(camera_motions, point_indices, strict=True)])

    # X rotates B's rotation axes onto A's, and, if the lever arm is short, B's translations onto A's (Kabsch).
    typical_depth = np.median(source_points[..., 2])
    body_vectors, camera_vectors = (
        np.concatenate([Rotation.from_matrix(motions[:, :3, :3]).as_rotvec(), motions[:, :3, 3] / typical_depth])
        for motions in (body_motions, observed)
    )
    left, _, right = np.linalg.svd(body_vectors.T @ camera_vectors)
    initial_rotation = left @ np.diag([1, 1, np.linalg.det(left @ right)]) @ right

    def make_mount(parameters: np.ndarray) -> np.ndarray:
        body_from_camera = np.eye(4)
        body_from_camera[:3, :3] = initial_rotation @ Rotation.from_rotvec(parameters[:3]).as_matrix()
        body_from_camera[:3, 3] = parameters[3:]
        return body_from_camera

    def compute_residuals(parameters: np.ndarray) -> np.ndarray:
        body_from_camera = make_mount(parameters)
        predicted = np.linalg.inv(body_from_camera) @ body_motions @ body_from_camera
        points = source_points @ predicted[:, :3, :3].transpose(0, 2, 1) + predicted[:, None, :3, 3]
        errors = (points - target_points) / source_points[..., 2:]
        return np.append(errors, _TRANSLATION_PRIOR * np.sqrt(errors.size) * parameters[3:])

    return make_mount(least_squares(compute_residuals, np.zeros(6), loss="soft_l1", f_scale=0.01, max_nfev=15).x)
