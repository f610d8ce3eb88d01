# mypy: allow-untyped-defs
"""The three lens models in Triton, with their Jacobians and the gradients of those.

(u, v) = (x / z, y / z) is a point on the normalised image plane. Vectors are tuples of components.
"""

import triton
import triton.language as tl

from scene4d.geometry import cameras
from scene4d.kernels.render import constants
from scene4d.kernels.render.triton_vectors import dot, load_vector, scale_vector

NEAR_PLANE_M = tl.constexpr(cameras.NEAR_PLANE_M)
GUARD_BAND = tl.constexpr(constants.GUARD_BAND)


@triton.jit
def _compute_atan(x):
    """Halve the angle three times, then sum the Taylor series. Triton's interpreter has no libdevice."""
    for _ in tl.static_range(3):
        x = x / (1 + tl.sqrt(1 + x * x))
    x2 = x * x
    return 8 * x * (1 - x2 * (1 / 3 - x2 * (1 / 5 - x2 * (1 / 7 - x2 / 9))))


@triton.jit
def _compute_radial_distortion(u, v, distortion, LENS: tl.constexpr):
    """Evaluate the radial part of the lens, which maps p = (u, v) to `factor` * p.

    Returns:
        factor: The radial scale.
        slope: Such that the gradient of `factor` is `slope` * p.
        curvature: Such that the gradient of `slope` is `curvature` * p.
        is_monotonic: Whether the distorted radius still increases with the radius.
    """
    c0, c1, c2 = load_vector(distortion)
    c3 = tl.load(distortion + 3)
    c4 = tl.load(distortion + 4)
    r2 = u * u + v * v
    if LENS == "radtan":  # c0, c1 and c4 are k1, k2 and k3
        factor = 1 + r2 * (c0 + r2 * (c1 + r2 * c4))
        slope = 2 * c0 + r2 * (4 * c1 + r2 * 6 * c4)
        curvature = 8 * c1 + 24 * c4 * r2
        is_monotonic = factor + slope * r2 > 0
        for quarter in tl.static_range(1, 4):  # the polynomial may have turned back at a smaller radius
            inner_r2 = r2 * (0.25 * quarter)
            is_monotonic = is_monotonic & (1 + inner_r2 * (3 * c0 + inner_r2 * (5 * c1 + inner_r2 * 7 * c4)) > 0)
    else:  # f(theta) = theta + c0 theta^2 + ... + c4 theta^6, with theta = atan(r)
        r = tl.sqrt(r2 + 1e-8)
        theta = _compute_atan(r)
        theta_slope = 1 / (1 + r2)
        f_slope = 1 + theta * (2 * c0 + theta * (3 * c1 + theta * (4 * c2 + theta * (5 * c3 + theta * 6 * c4))))
        f_curvature = 2 * c0 + theta * (6 * c1 + theta * (12 * c2 + theta * (20 * c3 + theta * 30 * c4)))
        factor = theta * (1 + theta * (c0 + theta * (c1 + theta * (c2 + theta * (c3 + theta * c4))))) / r
        slope = (f_slope * theta_slope - factor) / (r * r)
        curvature = ((f_curvature / r - 2 * f_slope) * theta_slope * theta_slope - 3 * slope) / (r * r)
        is_monotonic = f_slope > 0
    return factor, slope, curvature, is_monotonic


@triton.jit
def _clamp_to_guard_band(coordinate, focal_length, principal_point, image_size):
    """Clamp a normalised coordinate to the image and its guard band."""
    low = (-0.5 - image_size * GUARD_BAND - principal_point) / focal_length
    high = (image_size - 0.5 + image_size * GUARD_BAND - principal_point) / focal_length
    return tl.minimum(tl.maximum(coordinate, low), high)


@triton.jit
def project_point(point, intrinsics, distortion, width, height, LENS: tl.constexpr):
    """Project a camera-frame point.

    Returns:
        The pixel's x and y, the two rows of their Jacobian, whether the lens images the point, and the intermediate
        values that `backpropagate_projection` takes.
    """
    fx, fy, cx = load_vector(intrinsics)
    cy = tl.load(intrinsics + 3)
    z = point[2]
    u = point[0] / z
    v = point[1] / z
    is_visible = z > NEAR_PLANE_M
    # [[j_xx, j_xy], [j_xy, j_yy]] is the Jacobian of the distortion, and the whole one is taken at the clamped point.
    if LENS == "pinhole":
        distorted_u = u
        distorted_v = v
        j_xx = 1.0
        j_xy = 0.0
        j_yy = 1.0
        clamped_u = _clamp_to_guard_band(u, fx, cx, width)
        clamped_v = _clamp_to_guard_band(v, fy, cy, height)
    else:
        factor, slope, _, is_monotonic = _compute_radial_distortion(u, v, distortion, LENS)
        distorted_u = factor * u
        distorted_v = factor * v
        j_xx = factor + slope * u * u
        j_xy = slope * u * v
        j_yy = factor + slope * v * v
        clamped_u = u
        clamped_v = v
        is_visible = is_visible & is_monotonic
        if LENS == "radtan":
            p1 = tl.load(distortion + 2)
            p2 = tl.load(distortion + 3)
            distorted_u += 2 * p1 * u * v + p2 * (3 * u * u + v * v)
            distorted_v += 2 * p2 * u * v + p1 * (3 * v * v + u * u)
            j_xx += 2 * p1 * v + 6 * p2 * u
            j_xy += 2 * p1 * u + 2 * p2 * v
            j_yy += 2 * p2 * u + 6 * p1 * v
            is_visible = is_visible & (_clamp_to_guard_band(distorted_u, fx, cx, width) == distorted_u)
            is_visible = is_visible & (_clamp_to_guard_band(distorted_v, fy, cy, height) == distorted_v)
    scale_x = fx / z
    scale_y = fy / z
    jacobian_x = (scale_x * j_xx, scale_x * j_xy, -scale_x * (j_xx * clamped_u + j_xy * clamped_v))
    jacobian_y = (scale_y * j_xy, scale_y * j_yy, -scale_y * (j_xy * clamped_u + j_yy * clamped_v))
    intermediates = (u, v, clamped_u, clamped_v, scale_x, scale_y)
    return fx * distorted_u + cx, fy * distorted_v + cy, jacobian_x, jacobian_y, is_visible, intermediates


@triton.jit
def backpropagate_projection(
    grad_x, grad_y, grad_jacobian_x, grad_jacobian_y, jacobian_x, jacobian_y, z, intermediates,
    distortion, LENS: tl.constexpr,
):  # fmt: skip
    """Return the gradient of the camera-frame point, from those of its pixel and of its Jacobian."""
    u, v, clamped_u, clamped_v, scale_x, scale_y = intermediates
    # The Jacobian's last column depends on (u, v) only where they were not clamped.
    grad_u = (grad_x * jacobian_x[0] + grad_y * jacobian_y[0]) * z
    grad_u -= tl.where(clamped_u == u, grad_jacobian_x[2] * jacobian_x[0] + grad_jacobian_y[2] * jacobian_y[0], 0.0)
    grad_v = (grad_x * jacobian_x[1] + grad_y * jacobian_y[1]) * z
    grad_v -= tl.where(clamped_v == v, grad_jacobian_x[2] * jacobian_x[1] + grad_jacobian_y[2] * jacobian_y[1], 0.0)
    if LENS != "pinhole":
        grad_row_x = scale_vector(scale_x, grad_jacobian_x)
        grad_row_y = scale_vector(scale_y, grad_jacobian_y)
        grad_xx = grad_row_x[0] - grad_row_x[2] * u
        grad_xy = grad_row_x[1] - grad_row_x[2] * v + grad_row_y[0] - grad_row_y[2] * u
        grad_yy = grad_row_y[1] - grad_row_y[2] * v
        _, slope, curvature, _ = _compute_radial_distortion(u, v, distortion, LENS)
        grad_radial = slope * (grad_xx + grad_yy) + curvature * (grad_xx * u * u + grad_xy * u * v + grad_yy * v * v)
        grad_u += grad_radial * u + slope * (2 * grad_xx * u + grad_xy * v)
        grad_v += grad_radial * v + slope * (2 * grad_yy * v + grad_xy * u)
        if LENS == "radtan":
            p1 = tl.load(distortion + 2)
            p2 = tl.load(distortion + 3)
            grad_u += 6 * p2 * grad_xx + 2 * p1 * grad_xy + 2 * p2 * grad_yy
            grad_v += 6 * p1 * grad_yy + 2 * p2 * grad_xy + 2 * p1 * grad_xx
    return (
        grad_u / z,
        grad_v / z,
        -(dot(grad_jacobian_x, jacobian_x) + dot(grad_jacobian_y, jacobian_y) + grad_u * u + grad_v * v) / z,
    )
