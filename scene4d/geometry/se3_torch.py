"""SE(3) in PyTorch: batched and differentiable. `se3` is the NumPy counterpart.

A pose is a 4x4 matrix named for its direction, such as `world_from_camera`. Quaternions are wxyz. Leading dimensions
broadcast. Products are written without matmul, which autocast and TF32 would round.
"""

import roma
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

Pose = Float[Tensor, "*batch 4 4"]
Rotation = Float[Tensor, "*batch 3 3"]
Quaternion = Float[Tensor, "*batch 4"]


def make_pose(rotation: Rotation, translation: Float[Tensor, "*batch 3"]) -> Pose:
    """Return [[rotation, translation], [0, 1]]. Both arguments have the same batch shape."""
    top_rows = torch.cat([rotation, translation[..., None]], -1)
    return F.pad(top_rows, (0, 0, 0, 1)) + F.pad(top_rows.new_ones(1, 1), (3, 0, 3, 0))


def rotate_vectors(rotation: Rotation, vectors: Float[Tensor, "*batch 3"]) -> Float[Tensor, "*batch 3"]:
    """Return `R v` for each vector `v`."""
    x, y, z = vectors[..., None].unbind(-2)
    return rotation[..., 0] * x + rotation[..., 1] * y + rotation[..., 2] * z


def transform_points(target_from_source: Pose, points: Float[Tensor, "*batch 3"]) -> Float[Tensor, "*batch 3"]:
    """Return `R p + t` for each point `p`."""
    return rotate_vectors(target_from_source[..., :3, :3], points) + target_from_source[..., :3, 3]


def compose_poses(a_from_b: Pose, b_from_c: Pose) -> Pose:
    """Return `a_from_c = a_from_b @ b_from_c`."""
    return (a_from_b[..., None] * b_from_c[..., None, :, :]).sum(-2)


def invert_pose(pose: Pose) -> Pose:
    """Invert rigid poses."""
    rotation = pose[..., :3, :3].mT
    return make_pose(rotation, -rotate_vectors(rotation, pose[..., :3, 3]))


def quaternion_to_rotation(wxyz: Quaternion) -> Rotation:
    """Convert quaternions of any length to rotation matrices."""
    return roma.unitquat_to_rotmat(F.normalize(wxyz, dim=-1).roll(-1, -1))


def rotation_to_quaternion(rotation: Rotation) -> Quaternion:
    """Return unit quaternions with w >= 0. Unlike RoMa's conversion, this never synchronises with the GPU."""
    # Shepperd's method: `outer` is 4 q q^T, and its row with the largest diagonal entry is the best conditioned.
    trace = rotation.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
    skew = rotation - rotation.mT
    axis = torch.stack([skew[..., 2, 1], skew[..., 0, 2], skew[..., 1, 0]], -1)[..., None]
    symmetric = rotation + rotation.mT + (1 - trace) * torch.eye(3, dtype=trace.dtype, device=trace.device)
    outer = torch.cat([torch.cat([1 + trace, axis.mT], -1), torch.cat([axis, symmetric], -1)], -2)
    pivot = outer.diagonal(dim1=-2, dim2=-1).argmax(-1)[..., None, None]
    wxyz = F.normalize(outer.take_along_dim(pivot, -2)[..., 0, :], dim=-1)
    return torch.where(wxyz[..., :1] < 0, -wxyz, wxyz)


def multiply_quaternions(left: Quaternion, right: Quaternion) -> Quaternion:
    """Return the Hamilton product, which rotates by `right` and then by `left`."""
    left, right = torch.broadcast_tensors(left, right)
    return roma.quat_product(left.roll(-1, -1), right.roll(-1, -1)).roll(1, -1)


def yaw_to_rotation(yaw: Float[Tensor, "*batch"]) -> Rotation:
    """Return the rotations by `yaw` radians about +z."""
    cos = yaw.cos()
    sin = yaw.sin()
    zero = torch.zeros_like(yaw)
    return torch.stack([cos, -sin, zero, sin, cos, zero, zero, zero, zero + 1], -1).unflatten(-1, (3, 3))


def slerp_quaternions(start: Quaternion, end: Quaternion, alpha: Float[Tensor, "*batch"]) -> Quaternion:
    """Interpolate unit quaternions along the shortest arc. An `alpha` outside 0..1 extrapolates."""
    cosine = (start * end).sum(-1, keepdim=True)
    end = torch.where(cosine < 0, -end, end)
    angle_over_pi = cosine.abs().clamp(max=1 - 1e-7).acos() / torch.pi
    alpha = alpha[..., None]
    # sin(alpha * angle) is proportional to alpha * sinc(alpha * angle / pi), which stays accurate at angle = 0.
    start_term = (1 - alpha) * torch.sinc((1 - alpha) * angle_over_pi) * start
    end_term = alpha * torch.sinc(alpha * angle_over_pi) * end
    return F.normalize(start_term + end_term, dim=-1)


def interpolate_poses(
    poses: Float[Tensor, "*batch knots 4 4"],
    times: Float[Tensor, "*batch knots"],
    query_times: Float[Tensor, "*batch queries"],
) -> Float[Tensor, "*batch queries 4 4"]:
    """Interpolate `poses` at `query_times`: linear in translation, SLERP in rotation, extrapolated past both ends.

    `times` must increase strictly.
    """
    if times.shape[-1] == 1:
        return poses.expand(*query_times.shape, 4, 4)
    next_indices = torch.searchsorted(times.contiguous(), query_times.contiguous()).clamp(1, times.shape[-1] - 1)
    start_times = times.gather(-1, next_indices - 1)
    end_times = times.gather(-1, next_indices)
    alpha = ((query_times - start_times) / (end_times - start_times)).to(poses.dtype)
    knots = torch.cat([poses[..., :3, 3], rotation_to_quaternion(poses[..., :3, :3])], -1)
    start = knots.take_along_dim(next_indices[..., None] - 1, -2)
    end = knots.take_along_dim(next_indices[..., None], -2)
    rotation = quaternion_to_rotation(slerp_quaternions(start[..., 3:], end[..., 3:], alpha))
    return make_pose(rotation, torch.lerp(start[..., :3], end[..., :3], alpha[..., None]))
