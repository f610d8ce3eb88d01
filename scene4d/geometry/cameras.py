"""One camera type for pinhole, radial-tangential and f-theta lenses.

Axes are OpenCV's (right, down, forward), and integer coordinates are pixel centres. Normalised coordinates are those
on the plane z = 1.
"""

from dataclasses import dataclass
from typing import Literal, Self

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from scene4d.geometry.tensors import TensorFields, make_constant_vector

Lens = Literal["pinhole", "radtan", "ftheta"]
NEAR_PLANE_M = 1e-2  # a point with a smaller z is not visible
_NEWTON_ITERATIONS = 8


@dataclass
class Camera(TensorFields):
    """A batch of cameras that share a lens model and an image size.

    `intrinsics` is (fx, fy, cx, cy) in pixels. For `radtan`, `distortion` is OpenCV's (k1, k2, p1, p2, k3). For
    `ftheta` it is (d2, ..., d6): a ray at angle a from the axis lands a + d2 a^2 + ... + d6 a^6 focal lengths from the
    principal point.
    """

    intrinsics: Float[Tensor, "*batch 4"]
    distortion: Float[Tensor, "*batch 5"]
    width: int
    height: int
    lens: Lens = "pinhole"

    @classmethod
    def pinhole(cls, fx: float, fy: float, cx: float, cy: float, width: int, height: int) -> Self:
        """Make one camera without distortion. All arguments are in pixels."""
        return cls(torch.tensor([fx, fy, cx, cy], dtype=torch.float32), torch.zeros(5), width, height)

    def compute_matrix(self) -> Float[Tensor, "*batch 3 3"]:
        """Return the intrinsic matrix K."""
        fx, fy, cx, cy = self.intrinsics.unbind(-1)
        zero = torch.zeros_like(fx)
        return torch.stack([fx, zero, cx, zero, fy, cy, zero, zero, zero + 1], -1).unflatten(-1, (3, 3))

    def project(
        self, points: Float[Tensor, "*batch n 3"]
    ) -> tuple[Float[Tensor, "*batch n 2"], Bool[Tensor, "*batch n"]]:
        """Return the pixel (x, y) of each camera-frame point, and whether it is in front and inside the image."""
        xy = points[..., :2]
        z = points[..., 2:]
        is_visible = z[..., 0] > NEAR_PLANE_M
        distortion = self.distortion[..., None, :]
        if self.lens == "ftheta":
            axis_distance = (xy.square().sum(-1, keepdim=True) + 1e-18).sqrt()
            radius, slope = compute_ftheta_radius(torch.atan2(axis_distance, z.clamp(min=NEAR_PLANE_M)), distortion)
            normalised = xy * (radius / axis_distance)
            is_visible = is_visible & (slope[..., 0] > 0)
        else:
            normalised = xy / z.clamp(min=NEAR_PLANE_M)
        if self.lens == "radtan":
            # Far outside the field of view, the polynomial maps points back into the image.
            is_visible = is_visible & (normalised.square().sum(-1) <= self._compute_max_squared_radius() * 1.1)
            normalised = distort_radtan(normalised.clamp(-10, 10), distortion)[0]
        pixels = normalised * self.intrinsics[..., None, :2] + self.intrinsics[..., None, 2:]
        x, y = pixels.unbind(-1)
        return pixels, is_visible & (x >= -0.5) & (x < self.width - 0.5) & (y >= -0.5) & (y < self.height - 0.5)

    def unproject(self, pixels: Float[Tensor, "*batch n 2"]) -> Float[Tensor, "*batch n 3"]:
        """Return the ray through each pixel (x, y), scaled to z = 1, so that ray * z-depth is the point."""
        normalised = (pixels - self.intrinsics[..., None, 2:]) / self.intrinsics[..., None, :2]
        if self.lens == "radtan":
            normalised = _undistort_radtan(normalised, self.distortion[..., None, :])
        elif self.lens == "ftheta":
            normalised = _undistort_ftheta(normalised, self.distortion[..., None, :])
        return F.pad(normalised, (0, 1), value=1.0)

    def compute_rays(self) -> Float[Tensor, "*batch height width 3"]:
        """Return `unproject` of every pixel."""
        x = torch.arange(self.width, device=self.intrinsics.device)
        y = torch.arange(self.height, device=self.intrinsics.device)
        pixels = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1).flatten(0, 1).to(self.intrinsics.dtype)
        return self.unproject(pixels).unflatten(-2, (self.height, self.width))

    def resize(self, width: int, height: int) -> Self:
        """Return the camera of the image resized to `width` x `height`, with its outer edges aligned."""
        scale_x = width / self.width
        scale_y = height / self.height
        fx, fy, cx, cy = self.intrinsics.unbind(-1)
        intrinsics = [fx * scale_x, fy * scale_y, (cx + 0.5) * scale_x - 0.5, (cy + 0.5) * scale_y - 0.5]
        return self.replace(intrinsics=torch.stack(intrinsics, -1), width=width, height=height)

    def crop(self, left: int, top: int, width: int, height: int) -> Self:
        """Return the camera of `image[top : top + height, left : left + width]`."""
        intrinsics = self.intrinsics - make_constant_vector(self.intrinsics, (0, 0, left, top))
        return self.replace(intrinsics=intrinsics, width=width, height=height)

    def _compute_max_squared_radius(self) -> Float[Tensor, "*batch 1"]:
        """Return the largest squared radius of an undistorted image corner, in normalised coordinates."""
        coordinates = (0, 0, self.width, 0, 0, self.height, self.width, self.height)
        corners = make_constant_vector(self.intrinsics, coordinates).view(4, 2)
        return self.unproject(corners - 0.5)[..., :2].square().sum(-1).amax(-1, keepdim=True)


def compute_ftheta_radius(
    angle: Float[Tensor, "*batch 1"], distortion: Float[Tensor, "*batch 5"]
) -> tuple[Float[Tensor, "*batch 1"], Float[Tensor, "*batch 1"]]:
    """Return the image radius in focal lengths of a ray at `angle` radians from the axis, and its derivative."""
    radius = slope = torch.zeros_like(angle)
    for power in range(6, 1, -1):  # Horner's method
        coefficient = distortion[..., power - 2, None]
        radius = (radius + coefficient) * angle
        slope = (slope + power * coefficient) * angle
    return (radius + 1) * angle, slope + 1


def distort_radtan(
    normalised: Float[Tensor, "*batch 2"], distortion: Float[Tensor, "*batch 5"]
) -> tuple[Float[Tensor, "*batch 2"], tuple[Tensor, Tensor, Tensor]]:
    """Apply Brown-Conrady distortion. Return the result, and the entries (xx, xy, yy) of its symmetric Jacobian."""
    x, y = normalised.unbind(-1)
    k1, k2, p1, p2, k3 = distortion.unbind(-1)
    r2 = x * x + y * y
    radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
    slope = 2 * (k1 + r2 * (2 * k2 + r2 * 3 * k3))  # the gradient of `radial` is slope * (x, y)
    distorted_x = x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x)
    distorted_y = y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y)
    j_xx = radial + slope * x * x + 2 * p1 * y + 6 * p2 * x
    j_yy = radial + slope * y * y + 2 * p2 * x + 6 * p1 * y
    distorted = torch.stack([distorted_x, distorted_y], -1)
    j_xy = slope * x * y + 2 * (p1 * x + p2 * y)
    return distorted, (j_xx, j_xy, j_yy)


def _undistort_radtan(target: Tensor, distortion: Tensor) -> Tensor:
    """Invert `distort_radtan` by Newton's method."""
    normalised = target
    for _ in range(_NEWTON_ITERATIONS):
        distorted, (j_xx, j_xy, j_yy) = distort_radtan(normalised, distortion)
        dx, dy = (distorted - target).unbind(-1)
        adjugate_product = torch.stack([j_yy * dx - j_xy * dy, j_xx * dy - j_xy * dx], -1)
        normalised = normalised - adjugate_product / (j_xx * j_yy - j_xy * j_xy)[..., None]
    return normalised


def _undistort_ftheta(distorted: Tensor, distortion: Tensor) -> Tensor:
    """Solve for each ray's angle by Newton's method, and return its normalised coordinates."""
    angle = target_radius = distorted.norm(dim=-1, keepdim=True).clamp(min=1e-9)
    for _ in range(_NEWTON_ITERATIONS):
        radius, slope = compute_ftheta_radius(angle, distortion)
        angle = angle - (radius - target_radius) / slope
    return distorted * (angle.clamp(max=torch.pi / 2 - 1e-2).tan() / target_radius)  # z-depth needs under 90 degrees
