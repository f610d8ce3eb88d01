"""The reference rasteriser: EWA projection under autograd, then `reference_blend`.

`triton_project` and `triton_lens` define the notation that both implementations use.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from scene4d.geometry.cameras import NEAR_PLANE_M, Camera, compute_ftheta_radius, distort_radtan
from scene4d.kernels.cell_ranges import CHUNK_SIZE, select_rows
from scene4d.kernels.render.constants import BLUR_VARIANCE, GUARD_BAND, MAX_RADIUS_SIGMAS, MIN_ALPHA
from scene4d.kernels.render.reference_blend import BlendFunction

Vector = list[Tensor]  # one [n] tensor per component, which is much faster on a CPU than a short last dimension


def render_views(
    gaussians: list[Tensor], camera: Camera, camera_from_world: Tensor, blend: Callable = BlendFunction.apply
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the blended values, depth and alpha of (means, quaternions, scales, opacities, values)."""
    images = [_render_view(gaussians, camera[view], pose, blend) for view, pose in enumerate(camera_from_world)]
    means, *_, values = gaussians
    stacked = torch.stack(images) if images else means.new_zeros(0, values.shape[1] + 2)
    stacked = stacked.view(*stacked.shape[:2], camera.height, camera.width)
    return stacked[:, :-2].permute(0, 2, 3, 1).contiguous(), stacked[:, -2], stacked[:, -1]


def _render_view(gaussians: list[Tensor], camera: Camera, camera_from_world: Tensor, blend: Callable) -> Tensor:
    """Return [channels + 2, pixels]: the blended values, depth and alpha."""
    visible_indices = _cull_and_sort(gaussians, camera, camera_from_world)
    means, quaternions, scales, opacities, values = select_rows(visible_indices, *gaussians)
    geometry, depths = _project_gaussians(means, quaternions, scales, camera, camera_from_world)
    features = torch.cat([values.T, depths[None]])
    return blend(torch.stack([*geometry, opacities]), features, camera.width, camera.height)


@torch.no_grad()
def _cull_and_sort(gaussians: list[Tensor], camera: Camera, camera_from_world: Tensor) -> Tensor:
    """Return the indices of the Gaussians whose bounding sphere may overlap the image, nearest first."""
    means, _, scales, opacities, _ = gaussians
    visible_masks = []
    depths = []
    chunks = zip(means.split(CHUNK_SIZE), scales.split(CHUNK_SIZE), opacities.split(CHUNK_SIZE), strict=True)
    for chunk_means, chunk_scales, chunk_opacities in chunks:
        points = _transform_to_camera(chunk_means, camera_from_world)
        pixels, jacobian, is_visible = _project_points(points, camera)
        max_variance = chunk_scales.square().amax(1)
        for centre, row, size in zip(pixels, jacobian, (camera.width, camera.height), strict=True):
            radius = MAX_RADIUS_SIGMAS * (_dot(row, row) * max_variance + BLUR_VARIANCE).sqrt()
            is_visible &= (centre + radius >= 0) & (centre - radius <= size - 1)
        visible_masks.append(is_visible & (chunk_opacities >= MIN_ALPHA))
        depths.append(points[2])
    visible_indices = torch.cat(visible_masks).nonzero()[:, 0]
    # Positive floats have the order of their bits, and integers sort faster.
    depth_bits = torch.cat(depths)[visible_indices].view(torch.int32 if means.dtype == torch.float32 else torch.int64)
    return visible_indices[depth_bits.argsort(stable=True)]


def _project_gaussians(
    means: Tensor, quaternions: Tensor, scales: Tensor, camera: Camera, camera_from_world: Tensor
) -> tuple[Vector, Tensor]:
    """Return each splat as (x, y, 1 / std(y), 1 / std(x | y), slope of x on y), and its depth."""
    points = _transform_to_camera(means, camera_from_world)
    pixels, jacobian, _ = _project_points(points, camera)
    w, *xyz = F.normalize(quaternions, dim=1).T.contiguous()
    world_from_camera_rotation = camera_from_world[:3, :3].T.tolist()
    axis_scales = scales.T.contiguous()

    def compute_root_row(jacobian_row: Vector) -> Vector:
        """Rotate to the world and on into the Gaussian's axes, then scale: one row of M = J W R S."""
        row = [
            a * jacobian_row[0] + b * jacobian_row[1] + c * jacobian_row[2] for a, b, c in world_from_camera_rotation
        ]
        first_cross = [2 * component for component in _cross(row, xyz)]
        second_cross = _cross(first_cross, xyz)
        return [(row[i] + w * first_cross[i] + second_cross[i]) * scale for i, scale in enumerate(axis_scales)]

    root_x = compute_root_row(jacobian[0])
    root_y = compute_root_row(jacobian[1])
    root_cross = _cross(root_x, root_y)
    variance_y = _dot(root_y, root_y) + BLUR_VARIANCE
    # By Lagrange's identity the determinant is a sum of squares, which has no cancellation.
    determinant = _dot(root_cross, root_cross) + BLUR_VARIANCE * (_dot(root_x, root_x) + variance_y)
    whitening = [variance_y.rsqrt(), (variance_y / determinant).sqrt(), _dot(root_x, root_y) / variance_y]
    return [*pixels, *whitening], points[2]


def _project_points(points: Vector, camera: Camera) -> tuple[Vector, list[Vector], Tensor]:
    """Return the pixel of each camera-frame point, the two rows of its Jacobian, and whether the lens images it."""
    fx, fy, cx, cy = camera.intrinsics.tolist()
    x, y, z = points
    u = x / z
    v = y / z
    is_visible = z > NEAR_PLANE_M
    min_u, max_u = _compute_guard_band(camera.width, cx, fx)
    min_v, max_v = _compute_guard_band(camera.height, cy, fy)
    if camera.lens == "pinhole":
        zero = torch.zeros_like(z)
        scale_x = fx / z
        scale_y = fy / z
        jacobian = [
            [scale_x, zero, -scale_x * u.clamp(min_u, max_u)],
            [zero, scale_y, -scale_y * v.clamp(min_v, max_v)],
        ]
        return [fx * u + cx, fy * v + cy], jacobian, is_visible

    r2 = u * u + v * v
    if camera.lens == "radtan":
        distorted, (j_xx, j_xy, j_yy) = distort_radtan(torch.stack([u, v], -1), camera.distortion)
        distorted_u, distorted_v = distorted.unbind(-1)
        is_visible &= (distorted_u >= min_u) & (distorted_u <= max_u) & (distorted_v >= min_v) & (distorted_v <= max_v)
        k1, k2, _, _, k3 = camera.distortion.tolist()
        for fraction in (0.25, 0.5, 0.75, 1.0):  # past a turning point, the polynomial maps back into the image
            inner_r2 = r2.detach() * fraction
            is_visible &= 1 + inner_r2 * (3 * k1 + inner_r2 * (5 * k2 + inner_r2 * 7 * k3)) > 0
    else:
        r = (r2 + 1e-8).sqrt()
        radius, radius_slope = (output[:, 0] for output in compute_ftheta_radius(r.atan()[:, None], camera.distortion))
        is_visible &= radius_slope > 0
        factor = radius / r
        slope = (radius_slope / (1 + r2) - factor) / (r * r)
        distorted_u = factor * u
        distorted_v = factor * v
        j_xx = factor + slope * u * u
        j_xy = slope * u * v
        j_yy = factor + slope * v * v
    jacobian = [
        [scale * j_u, scale * j_v, -scale * (j_u * u + j_v * v)]
        for scale, j_u, j_v in ((fx / z, j_xx, j_xy), (fy / z, j_xy, j_yy))
    ]
    return [fx * distorted_u + cx, fy * distorted_v + cy], jacobian, is_visible


def _compute_guard_band(image_size: int, principal_point: float, focal_length: float) -> tuple[float, float]:
    """Return the range of normalised coordinates that the image and its guard band cover along one axis."""
    low = (-0.5 - GUARD_BAND * image_size - principal_point) / focal_length
    high = (image_size - 0.5 + GUARD_BAND * image_size - principal_point) / focal_length
    return low, high


def _transform_to_camera(means: Tensor, camera_from_world: Tensor) -> Vector:
    x, y, z = means.T.contiguous()
    return [a * x + b * y + c * z + translation for a, b, c, translation in camera_from_world[:3].tolist()]


def _dot(a: Vector, b: Vector) -> Tensor:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def _cross(a: Vector, b: Vector) -> Vector:
    return [a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]]
