# mypy: allow-untyped-defs
"""Frustum culling, EWA projection of Gaussians to 2D splats, and the gradient of that projection, in Triton.

The 2D covariance is M M^T + BLUR_VARIANCE I. M = J W R S is the projection's Jacobian times the view's rotation, the
Gaussian's rotation and its scales; `root_x` and `root_y` are the rows of M.
"""

import triton
import triton.language as tl

from scene4d.kernels.render import constants
from scene4d.kernels.render.triton_blend import MIN_ALPHA, RECORD_SIZE, TILE_SIZE
from scene4d.kernels.render.triton_lens import backpropagate_projection, project_point
from scene4d.kernels.render.triton_vectors import (
    add_scaled,
    cross,
    dot,
    load_vector,
    multiply_elementwise,
    scale_vector,
)
from scene4d.kernels.tile_boxes import compute_tile_range, store_float4, store_tile_box

BLUR_VARIANCE = tl.constexpr(constants.BLUR_VARIANCE)
MAX_RADIUS_SIGMAS = tl.constexpr(constants.MAX_RADIUS_SIGMAS)
BLOCK_SIZE = tl.constexpr(128)
_SIZE_ARGUMENTS = ["gaussian_count", "width", "height"]


@triton.jit
def _rotate_to_camera(pose, vector):
    """`pose` points to a row-major [4, 4] `camera_from_world`."""
    return dot(load_vector(pose), vector), dot(load_vector(pose + 4), vector), dot(load_vector(pose + 8), vector)


@triton.jit
def _rotate_to_world(pose, vector):
    partial_sum = add_scaled(vector[0], load_vector(pose), vector[1], load_vector(pose + 4))
    return add_scaled(1.0, partial_sum, vector[2], load_vector(pose + 8))


@triton.jit
def _load_mean_in_camera(pose, mean):
    x, y, z = _rotate_to_camera(pose, load_vector(mean))
    return x + tl.load(pose + 3), y + tl.load(pose + 7), z + tl.load(pose + 11)


@triton.jit
def _load_unit_quaternion(pointer):
    """Return the scalar and the vector part of the normalised quaternion, and the inverse of its original norm."""
    w = tl.load(pointer)
    xyz = load_vector(pointer + 1)
    inverse_norm = 1 / tl.maximum(tl.sqrt(w * w + dot(xyz, xyz)), 1e-12)
    return w * inverse_norm, scale_vector(inverse_norm, xyz), inverse_norm


@triton.jit
def _rotate_by_quaternion(w, xyz, vector):
    """Return v + 2 (w t + xyz x t) with t = xyz x v. Passing -w gives the inverse rotation."""
    t = cross(xyz, vector)
    return add_scaled(1.0, vector, 2.0, add_scaled(w, t, 1.0, cross(xyz, t)))


@triton.jit
def _compute_whitening(root_x, root_y):
    """Return 1 / std(x | y), 1 / std(y), and the regression slope of x on y, of the 2D covariance."""
    root_cross = cross(root_x, root_y)
    variance_y = dot(root_y, root_y) + BLUR_VARIANCE
    # By Lagrange's identity the determinant is a sum of squares, which has no cancellation.
    determinant = dot(root_cross, root_cross) + (dot(root_x, root_x) + variance_y) * BLUR_VARIANCE
    return tl.sqrt(variance_y / determinant), tl.rsqrt(variance_y), dot(root_x, root_y) / variance_y


@triton.jit(do_not_specialize=["view_count", *_SIZE_ARGUMENTS])
def cull_kernel(
    means, scales, opacities, visible_mask, view_count,
    poses, intrinsics, distortion, gaussian_count, width, height, LENS: tl.constexpr,
):  # fmt: skip
    """Set `visible_mask` [views, gaussians] where the Gaussian's bounding sphere may overlap the image."""
    view = tl.program_id(0) % view_count
    index = (tl.program_id(0) // view_count).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    gaussian = tl.minimum(index, gaussian_count - 1)
    point = _load_mean_in_camera(poses + 16 * view, means + 3 * gaussian)
    x, y, jacobian_x, jacobian_y, is_visible, _ = project_point(
        point, intrinsics + 4 * view, distortion + 5 * view, width, height, LENS
    )
    scale = load_vector(scales + 3 * gaussian)
    max_variance = tl.maximum(tl.maximum(scale[0] * scale[0], scale[1] * scale[1]), scale[2] * scale[2])
    radius_x = tl.sqrt(dot(jacobian_x, jacobian_x) * max_variance + BLUR_VARIANCE) * MAX_RADIUS_SIGMAS
    _, tile_count_x = compute_tile_range(x, radius_x, width, TILE_SIZE)
    radius_y = tl.sqrt(dot(jacobian_y, jacobian_y) * max_variance + BLUR_VARIANCE) * MAX_RADIUS_SIGMAS
    _, tile_count_y = compute_tile_range(y, radius_y, height, TILE_SIZE)
    is_visible = is_visible & (tile_count_x > 0) & (tile_count_y > 0) & (tl.load(opacities + gaussian) >= MIN_ALPHA)
    tl.store(visible_mask + view.to(tl.int64) * gaussian_count + index, is_visible, index < gaussian_count)


@triton.jit
def _get_splat_indices(visible_indices, splat_count, gaussian_count):
    """Return this program's splats, and the view and the Gaussian of each."""
    splat = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    flat_index = tl.minimum(splat, splat_count - 1)
    if visible_indices is not None:
        flat_index = tl.load(visible_indices + flat_index)
    return splat, flat_index // gaussian_count, flat_index % gaussian_count


@triton.jit(do_not_specialize=["splat_count", *_SIZE_ARGUMENTS])
def project_forward_kernel(
    means, quaternions, scales, opacities, visible_indices, records, depths, boxes, splat_count,
    poses, intrinsics, distortion, gaussian_count, width, height, LENS: tl.constexpr,
):  # fmt: skip
    """Store each splat's record (see `triton_blend.RECORD_SIZE`), depth and box of tiles."""
    splat, view, gaussian = _get_splat_indices(visible_indices, splat_count, gaussian_count)
    pose = poses + 16 * view
    scale = load_vector(scales + 3 * gaussian)
    opacity = tl.load(opacities + gaussian)
    point = _load_mean_in_camera(pose, means + 3 * gaussian)
    x, y, jacobian_x, jacobian_y, is_visible, _ = project_point(
        point, intrinsics + 4 * view, distortion + 5 * view, width, height, LENS
    )
    w, xyz, _ = _load_unit_quaternion(quaternions + 4 * gaussian)
    root_x = multiply_elementwise(_rotate_by_quaternion(-w, xyz, _rotate_to_world(pose, jacobian_x)), scale)
    root_y = multiply_elementwise(_rotate_by_quaternion(-w, xyz, _rotate_to_world(pose, jacobian_y)), scale)
    inverse_std_x, inverse_std_y, slope = _compute_whitening(root_x, root_y)

    record = records + splat * RECORD_SIZE
    mask = splat < splat_count
    store_float4(record, x, y, inverse_std_x, inverse_std_y, mask)
    store_float4(record + 4, slope, opacity, point[2], gaussian.to(tl.int32).to(tl.float32, bitcast=True), mask)
    tl.store(depths + splat, point[2], mask)
    cutoff = 2 * tl.log(opacity / MIN_ALPHA)  # the squared Mahalanobis distance at which alpha is MIN_ALPHA
    radius_x = tl.sqrt(cutoff * (dot(root_x, root_x) + BLUR_VARIANCE))
    first_x, tile_count_x = compute_tile_range(x, radius_x, width, TILE_SIZE)
    first_y, tile_count_y = compute_tile_range(y, tl.sqrt(cutoff) / inverse_std_y, height, TILE_SIZE)
    first_tile = (view.to(tl.int32) * tl.cdiv(height, TILE_SIZE) + first_y) * tl.cdiv(width, TILE_SIZE) + first_x
    outer_size = tl.where(is_visible & (inverse_std_x > 0), 1, 0)
    store_tile_box(boxes, splat, splat_count, first_tile, outer_size, tile_count_y, tile_count_x)


@triton.jit
def _add_gradient(target, gaussian, components, mask):
    """Add a tuple to row `gaussian` of `target`, atomically because several views contribute to one Gaussian."""
    for index in tl.static_range(len(components)):
        tl.atomic_add(target + len(components) * gaussian + index, components[index], mask, sem="relaxed")


@triton.jit(do_not_specialize=["splat_count", *_SIZE_ARGUMENTS])
def project_backward_kernel(
    means, quaternions, scales, opacities, visible_indices, moments,
    grad_means, grad_quaternions, grad_scales, grad_opacities, grad_values,
    splat_count, poses, intrinsics, distortion, gaussian_count, width, height,
    LENS: tl.constexpr, CHANNELS: tl.constexpr, MOMENT_COUNT: tl.constexpr,
):  # fmt: skip
    """Convert the `moments` of `blend_backward_kernel` to gradients of the Gaussians. None skips a gradient."""
    splat, view, gaussian = _get_splat_indices(visible_indices, splat_count, gaussian_count)
    splat_moments = moments + MOMENT_COUNT * tl.minimum(splat, splat_count - 1)
    has_gradient = splat < 0
    for index in tl.static_range(MOMENT_COUNT):
        has_gradient |= tl.load(splat_moments + index) != 0
    mask = has_gradient & (splat < splat_count)  # the geometry of the other splats may be NaN
    pose = poses + 16 * view
    scale = load_vector(scales + 3 * gaussian)
    view_distortion = distortion + 5 * view
    point = _load_mean_in_camera(pose, means + 3 * gaussian)
    _, _, jacobian_x, jacobian_y, _, intermediates = project_point(
        point, intrinsics + 4 * view, view_distortion, width, height, LENS
    )
    w, xyz, inverse_norm = _load_unit_quaternion(quaternions + 4 * gaussian)
    local_x = _rotate_by_quaternion(-w, xyz, _rotate_to_world(pose, jacobian_x))  # in the Gaussian's own axes
    local_y = _rotate_by_quaternion(-w, xyz, _rotate_to_world(pose, jacobian_y))
    root_x = multiply_elementwise(local_x, scale)
    root_y = multiply_elementwise(local_y, scale)
    inverse_std_x, inverse_std_y, slope = _compute_whitening(root_x, root_y)

    moment_xx, moment_xy, moment_yy = load_vector(splat_moments + 1)
    whitened_x = add_scaled(inverse_std_x, root_x, -inverse_std_x * slope, root_y)
    grad_root_x = add_scaled(inverse_std_x * moment_xx, whitened_x, inverse_std_x * moment_xy * inverse_std_y, root_y)
    grad_whitened_y = add_scaled(moment_xy, whitened_x, moment_yy * inverse_std_y, root_y)
    grad_root_y = add_scaled(inverse_std_y, grad_whitened_y, -slope, grad_root_x)
    grad_local_x = multiply_elementwise(grad_root_x, scale)
    grad_local_y = multiply_elementwise(grad_root_y, scale)
    if grad_opacities is not None:
        _add_gradient(grad_opacities, gaussian, (tl.load(splat_moments) / tl.load(opacities + gaussian),), mask)
    if grad_scales is not None:
        scale_terms_x = multiply_elementwise(grad_root_x, local_x)
        scale_terms_y = multiply_elementwise(grad_root_y, local_y)
        _add_gradient(grad_scales, gaussian, add_scaled(1.0, scale_terms_x, 1.0, scale_terms_y), mask)
    if grad_quaternions is not None:
        # With g the gradient of a rotation vector in the Gaussian's axes, that of q is 2 / |q| * q * (0, g).
        grad_tangent = add_scaled(
            2 * inverse_norm, cross(grad_local_x, local_x), 2 * inverse_norm, cross(grad_local_y, local_y)
        )
        grad_xyz = add_scaled(w, grad_tangent, 1.0, cross(xyz, grad_tangent))
        grad_w = -dot(xyz, grad_tangent)
        _add_gradient(grad_quaternions, gaussian, (grad_w, grad_xyz[0], grad_xyz[1], grad_xyz[2]), mask)
    if grad_means is not None:
        moment_x, moment_y, grad_depth = load_vector(splat_moments + 4)
        grad_jacobian_x = _rotate_to_camera(pose, _rotate_by_quaternion(w, xyz, grad_local_x))
        grad_jacobian_y = _rotate_to_camera(pose, _rotate_by_quaternion(w, xyz, grad_local_y))
        grad_x = inverse_std_x * moment_x
        grad_y = inverse_std_y * moment_y - slope * inverse_std_x * moment_x
        grad_point = backpropagate_projection(
            grad_x, grad_y, grad_jacobian_x, grad_jacobian_y, jacobian_x, jacobian_y, point[2], intermediates,
            view_distortion, LENS,
        )  # fmt: skip
        grad_mean = _rotate_to_world(pose, (grad_point[0], grad_point[1], grad_point[2] + grad_depth))
        _add_gradient(grad_means, gaussian, grad_mean, mask)
    if grad_values is not None:
        for channel in tl.static_range(CHANNELS):
            grad_value = tl.load(splat_moments + (MOMENT_COUNT - CHANNELS + channel))
            tl.atomic_add(grad_values + CHANNELS * gaussian + channel, grad_value, mask, sem="relaxed")
