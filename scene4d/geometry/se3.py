"""SE(3) in NumPy. `se3_torch` is the batched, differentiable counterpart.

A pose is a [4, 4] float64 matrix named for its direction, such as `world_from_camera`. A twist is [6]: a translation,
then a rotation vector; it acts from the left. Functions decorated with `jit` can also be called from numba code.
"""

import numpy as np
from jaxtyping import Float, Float32, Float64, Int
from scipy.spatial.transform import Rotation

from scene4d.utils.jit import jit

# These functions are too short to gain from releasing the GIL. `fastmath=False` is explicit, because otherwise the
# first caller's setting is inherited and the rounding depends on the order of compilation.
_jit_exact = jit(fastmath=False, error_model="numpy")


def transform_points(
    target_from_source: Float[np.ndarray, "4 4"], points: Float[np.ndarray, "*batch 3"]
) -> Float[np.ndarray, "*batch 3"]:
    """Return `R p + t` for each point `p`, in the wider of the two dtypes."""
    return points @ target_from_source[:3, :3].T + target_from_source[:3, 3]


@jit(inline="always")
def transform_point(
    target_from_source: np.ndarray, x: float, y: float, z: float, w: float
) -> tuple[float, float, float]:
    """Transform the homogeneous point (x, y, z, w) inside a compiled loop, with the caller's compiler options."""
    pose = target_from_source
    return (
        pose[0, 0] * x + pose[0, 1] * y + pose[0, 2] * z + pose[0, 3] * w,
        pose[1, 0] * x + pose[1, 1] * y + pose[1, 2] * z + pose[1, 3] * w,
        pose[2, 0] * x + pose[2, 1] * y + pose[2, 2] * z + pose[2, 3] * w,
    )


def transform_points_float32(
    target_from_source: Float[np.ndarray, "4 4"], points: Float[np.ndarray, "n 3"]
) -> Float32[np.ndarray, "n 3"]:
    """Transform a large float32 point cloud with float64 arithmetic, without a float64 copy of it."""
    return _transform_point_cloud(
        np.ascontiguousarray(target_from_source, np.float64), np.ascontiguousarray(points, np.float32)
    )


@_jit_exact
def _transform_point_cloud(target_from_source: np.ndarray, points: np.ndarray) -> np.ndarray:
    output = np.empty_like(points)
    for index in range(len(points)):
        point = transform_point(target_from_source, points[index, 0], points[index, 1], points[index, 2], 1.0)
        output[index, 0], output[index, 1], output[index, 2] = point
    return output


@jit(nogil=True, fastmath=False)
def transform_points_by_index(
    poses: Float64[np.ndarray, "k 4 4"],
    pose_indices: Int[np.ndarray, " n"],
    points: Float[np.ndarray, "n 3"],
    output: Float[np.ndarray, "n 3"],
) -> Float[np.ndarray, "n 3"]:
    """Fill `output[i]` with `points[i]` transformed by `poses[pose_indices[i]]`, and return `output`."""
    for index in range(len(points)):
        pose_index = np.uint32(pose_indices[index])  # unsigned, so that numba emits no check for negative indices
        for row in range(3):
            coordinate = poses[pose_index, row, 3]
            for column in range(3):
                coordinate += poses[pose_index, row, column] * points[index, column]
            output[index, row] = coordinate
    return output


@_jit_exact
def rotation_to_quaternion(rotation: np.ndarray) -> Float64[np.ndarray, "4"]:
    """Return the unit wxyz quaternion of a [3, 3] rotation or a [4, 4] pose. Its largest component is positive."""
    # Shepperd's method: `outer` is 4 q q^T, and its row with the largest diagonal entry is the best conditioned.
    outer = np.empty((4, 4))
    outer[0, 0] = 1 + rotation[0, 0] + rotation[1, 1] + rotation[2, 2]
    pivot = 0
    for i in range(3):
        outer[0, i + 1] = outer[i + 1, 0] = rotation[(i + 2) % 3, (i + 1) % 3] - rotation[(i + 1) % 3, (i + 2) % 3]
        for j in range(3):
            outer[i + 1, j + 1] = rotation[i, j] + rotation[j, i] + (i == j) * (2 - outer[0, 0])
        if outer[i + 1, i + 1] > outer[pivot, pivot]:
            pivot = i + 1
    quaternion = np.empty(4)
    for i in range(4):
        quaternion[i] = outer[pivot, i] / (2 * np.sqrt(outer[pivot, pivot]))
    return quaternion


@jit(nogil=True, fastmath=False, error_model="numpy")
def rotate_quaternions_by_index(
    poses: Float64[np.ndarray, "k 4 4"], pose_indices: Int[np.ndarray, " n"], quaternions: Float32[np.ndarray, "n 4"]
) -> Float32[np.ndarray, "n 4"]:
    """Return each wxyz quaternion `i`, multiplied from the left by the rotation of `poses[pose_indices[i]]`."""
    pose_quaternions = np.empty((len(poses), 4), np.float32)
    for pose_index in range(len(poses)):
        quaternion = rotation_to_quaternion(poses[pose_index])
        for i in range(4):
            pose_quaternions[pose_index, i] = quaternion[i]
    products = np.empty_like(quaternions)
    for index in range(len(quaternions)):
        pose_index = pose_indices[index]
        # The Hamilton product (a, b, c, d) * (w, x, y, z). Scalar loads avoid a view of each row.
        a = pose_quaternions[pose_index, 0]
        b = pose_quaternions[pose_index, 1]
        c = pose_quaternions[pose_index, 2]
        d = pose_quaternions[pose_index, 3]
        w = quaternions[index, 0]
        x = quaternions[index, 1]
        y = quaternions[index, 2]
        z = quaternions[index, 3]
        products[index, 0] = a * w - b * x - c * y - d * z
        products[index, 1] = a * x + b * w + c * z - d * y
        products[index, 2] = a * y - b * z + c * w + d * x
        products[index, 3] = a * z + b * y - c * x + d * w
    return products


def interpolate_pose(start: np.ndarray, end: np.ndarray, alpha: float) -> Float64[np.ndarray, "4 4"]:
    """Interpolate from `start` (`alpha` = 0) to `end` (`alpha` = 1): linear in translation, SLERP in rotation."""
    rotation_vector = Rotation.from_matrix(start[:3, :3].T @ end[:3, :3]).as_rotvec()
    pose = start + alpha * (end - start)
    pose[:3, :3] = start[:3, :3] @ Rotation.from_rotvec(alpha * rotation_vector).as_matrix()
    return pose


@_jit_exact
def make_pose_from_twist(twist: np.ndarray) -> np.ndarray:
    """Return the pose with translation `twist[:3]` and rotation vector `twist[3:]`.

    This is not the exponential map of SE(3): the translation is copied. Further entries of `twist` are ignored.
    """
    angle = np.sqrt(twist[3] ** 2 + twist[4] ** 2 + twist[5] ** 2) + 1e-100
    # Rodrigues' formula: R = cos(a) I + sin(a) / a [w]x + (1 - cos(a)) / a^2 w w^T.
    skew_weight = np.sin(angle) / angle
    outer_weight = 2 * (np.sin(angle / 2) / angle) ** 2
    pose = np.zeros((4, 4))
    for i in range(3):
        for j in range(3):
            pose[i, j] = outer_weight * twist[3 + i] * twist[3 + j]
        pose[i, i] += np.cos(angle)
        pose[i, (i + 1) % 3] -= skew_weight * twist[3 + (i + 2) % 3]
        pose[i, (i + 2) % 3] += skew_weight * twist[3 + (i + 1) % 3]
        pose[i, 3] = twist[i]
    pose[3, 3] = 1
    return pose


@_jit_exact
def make_twist_from_pose(pose: np.ndarray) -> np.ndarray:
    """Invert `make_pose_from_twist`, for a rotation angle below pi."""
    twist = np.empty(6)
    for i in range(3):
        twist[i] = pose[i, 3]
        twist[3 + i] = (pose[(i + 2) % 3, (i + 1) % 3] - pose[(i + 1) % 3, (i + 2) % 3]) / 2  # axis * sin(angle)
    sine = np.sqrt(twist[3] ** 2 + twist[4] ** 2 + twist[5] ** 2) + 1e-100
    angle = np.arctan2(sine, (pose[0, 0] + pose[1, 1] + pose[2, 2] - 1) / 2)
    for i in range(3, 6):
        twist[i] *= angle / sine
    return twist


@_jit_exact
def invert_pose(pose: np.ndarray) -> np.ndarray:
    """Invert one affine [4, 4] matrix by its adjugate, so that similarities are valid too."""
    inverse = np.zeros((4, 4))
    for i in range(3):
        row_1 = (i + 1) % 3
        row_2 = (i + 2) % 3
        for j in range(3):
            column_1 = (j + 1) % 3
            column_2 = (j + 2) % 3
            inverse[j, i] = (
                pose[row_1, column_1] * pose[row_2, column_2] - pose[row_1, column_2] * pose[row_2, column_1]
            )
    determinant = pose[0, 0] * inverse[0, 0] + pose[0, 1] * inverse[1, 0] + pose[0, 2] * inverse[2, 0]
    for i in range(3):
        for j in range(3):
            inverse[i, j] /= determinant
            inverse[i, 3] -= inverse[i, j] * pose[j, 3]
    inverse[3, 3] = 1
    return inverse


@_jit_exact
def orthonormalise_pose(pose: np.ndarray) -> np.ndarray:
    """Remove the rounding error that repeated extrapolation amplifies, by one Newton step: R (3 I - R^T R) / 2."""
    result = pose.copy()
    for i in range(3):
        for j in range(3):
            residual = pose[0, i] * pose[0, j] + pose[1, i] * pose[1, j] + pose[2, i] * pose[2, j] - (i == j)
            for row in range(3):
                result[row, j] -= pose[row, i] * residual / 2
    return result


@_jit_exact
def scale_translation(pose: np.ndarray, scale: float) -> np.ndarray:
    """Return a copy of `pose` whose translation is multiplied by `scale`."""
    result = pose.copy()
    for i in range(3):
        result[i, 3] *= scale
    return result


@_jit_exact
def compute_adjoints(poses: Float64[np.ndarray, "n 4 4"]) -> Float64[np.ndarray, "n 6 6"]:
    """Return each pose's adjoint [[R, [t]x R], [0, R]], which maps a twist on its right to one on its left."""
    adjoints = np.zeros((len(poses), 6, 6))
    for index in range(len(poses)):
        for i in range(3):
            row_1 = (i + 1) % 3
            row_2 = (i + 2) % 3
            for j in range(3):
                adjoints[index, i, j] = adjoints[index, 3 + i, 3 + j] = poses[index, i, j]
                adjoints[index, i, 3 + j] = (
                    poses[index, row_1, 3] * poses[index, row_2, j] - poses[index, row_2, 3] * poses[index, row_1, j]
                )
    return adjoints


@_jit_exact
def compute_pose_distance(first_from_world: np.ndarray, second_from_world: np.ndarray) -> tuple[float, float]:
    """Return the distance between two cameras' centres, and the angle between their orientations in radians."""
    world_from_second = invert_pose(second_from_world)
    squared_distance = 0.0
    trace = 0.0
    for i in range(3):
        offset = first_from_world[i, 3]
        for j in range(3):
            offset += first_from_world[i, j] * world_from_second[j, 3]
            trace += first_from_world[i, j] * world_from_second[j, i]
        squared_distance += offset * offset
    return np.sqrt(squared_distance), np.arccos(min(max((trace - 1) / 2, -1.0), 1.0))
