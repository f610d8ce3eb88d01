"""The feature pyramid network (FPN) that detection and occupancy share, and projection into its images."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int64
from torch import Tensor, nn

from scene4d.f4d.layers import encode_fourier, make_conv_block, make_mlp
from scene4d.f4d.runtime import RuntimeConfigurable
from scene4d.geometry.cameras import Camera
from scene4d.geometry.se3_torch import invert_pose, rotate_vectors, transform_points

LEVEL_COUNT = 3
_CAMERAS_PER_QUERY = 2
_RAY_OCTAVES = 4


@dataclass
class PyramidFeatures:
    """The features of n timestamps at strides 7, 14 and 28, with the calibration that projects into them."""

    levels: list[Float[Tensor, "n c rows columns d"]]
    camera: Camera  # [n, c], at the input images' size
    vehicle_from_camera: Float[Tensor, "n c 4 4"]

    def __post_init__(self) -> None:
        self.camera_from_vehicle = invert_pose(self.vehicle_from_camera)

    def select_cameras(self, points: Float[Tensor, "n q 3"]) -> Int64[Tensor, "n q views"]:
        """Return the indices of the cameras in which each vehicle-frame point is nearest to the image centre."""
        camera_points = transform_points(self.camera_from_vehicle[:, :, None], points[:, None])
        pixels, _ = self.camera.project(camera_points)
        is_behind = camera_points[..., 2] <= 0
        centre_distance = self._normalise_pixels(pixels).norm(dim=-1) + 1e9 * is_behind
        view_count = min(_CAMERAS_PER_QUERY, camera_points.shape[1])
        return centre_distance.topk(view_count, 1, largest=False).indices.mT.contiguous()

    def project_points(
        self, points: Float[Tensor, "n q heads p 3"], camera_indices: Int64[Tensor, "n q views"]
    ) -> tuple[Float[Tensor, "n q heads views p 2"], Bool[Tensor, "n q heads views p"]]:
        """Project vehicle-frame points into each query's cameras.

        Returns:
            coordinates: (x, y), from -1 to 1 between the image's outer edges.
            is_visible: Whether the point is in front of the camera and inside the image.
        """
        frame_indices = torch.arange(len(camera_indices), device=camera_indices.device)[:, None, None, None]
        selection = (frame_indices, camera_indices[:, :, None])
        camera_points = transform_points(self.camera_from_vehicle[selection][..., None, :, :], points[:, :, :, None])
        camera = self.camera.replace(  # indexed field by field, which torch.compile can trace
            intrinsics=self.camera.intrinsics[selection], distortion=self.camera.distortion[selection]
        )
        pixels, is_visible = camera.project(camera_points)
        return self._normalise_pixels(pixels), is_visible

    def _normalise_pixels(self, pixels: Tensor) -> Tensor:
        x, y = (pixels + 0.5).unbind(-1)
        return torch.stack([x * (2 / self.camera.width) - 1, y * (2 / self.camera.height) - 1], -1)


class FeaturePyramid(RuntimeConfigurable):
    """The aggregator's features enter at the top level; the encoder's and each cell's ray at the middle one."""

    def __init__(self, encoder_width: int, width: int) -> None:
        super().__init__()
        self.top = nn.Sequential(nn.LayerNorm(2 * encoder_width), nn.Linear(2 * encoder_width, width))
        self.middle = nn.Linear(encoder_width, width)
        self.bottom = nn.ConvTranspose2d(encoder_width, width, 2, 2)
        self.rays = make_mlp(6 * 2 * _RAY_OCTAVES, width, width)
        self.smooth = nn.ModuleList(make_conv_block(width, width) for _ in range(LEVEL_COUNT))

    def forward(
        self,
        context: Float[Tensor, "n*c rows columns 2*d"],
        encoder_features: Float[Tensor, "n*c 2*rows 2*columns d"],
        camera: Camera,
        vehicle_from_camera: Float[Tensor, "n c 4 4"],
    ) -> PyramidFeatures:
        """Build the pyramid from the aggregator's last tap, `context`. `camera` is [n, c], at the input size."""
        pose = vehicle_from_camera[:, :, None, None]
        camera_rays = camera.resize(encoder_features.shape[2], encoder_features.shape[1]).compute_rays()
        directions = F.normalize(rotate_vectors(pose[..., :3, :3], camera_rays), dim=-1)
        origins = pose[..., :3, 3].expand_as(directions)
        rays = torch.cat([directions, origins / 4], -1).flatten(0, 1)
        # Not compiled: in one graph with `middle`, the two biases would share one gradient tensor.
        ray_embedding = self.rays(encode_fourier(rays, _RAY_OCTAVES))
        inputs = (context, encoder_features, ray_embedding)
        levels = self.runtime.run_function(FeaturePyramid._compute_levels, self, *inputs)
        return PyramidFeatures([level.unflatten(0, pose.shape[:2]) for level in levels], camera, vehicle_from_camera)

    def _compute_levels(self, context: Tensor, encoder_features: Tensor, ray_embedding: Tensor) -> list[Tensor]:
        top = self.top(context).movedim(-1, 1)
        middle = (self.middle(encoder_features) + ray_embedding).movedim(-1, 1) + F.interpolate(top, scale_factor=2)
        bottom = self.bottom(encoder_features.movedim(-1, 1)) + F.interpolate(middle, scale_factor=2)
        levels = [smooth(level) for smooth, level in zip(self.smooth, (bottom, middle, top), strict=True)]
        return [level.to(encoder_features.dtype).movedim(1, -1).contiguous() for level in levels]
