"""The occupancy head: lifting to a bird's-eye view (BEV), then decoding height from channels."""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Float, UInt8
from torch import Tensor, nn

from scene4d.f4d.config import ModelConfig
from scene4d.f4d.heads.deformable import DecoderLayer, PositionEmbedding
from scene4d.f4d.heads.pyramid import PyramidFeatures
from scene4d.f4d.layers import make_conv_block
from scene4d.f4d.runtime import RuntimeConfigurable
from scene4d.geometry.grids import VoxelGrid
from scene4d.geometry.se3_torch import invert_pose, transform_points
from scene4d.geometry.tensors import TensorFields
from scene4d.io.driving import LabelSpec

_BEV_STRIDE = 4  # voxels along the side of a BEV cell
_PILLAR_POINT_COUNT = 4
_DEPTH_BIN_COUNT = 48


@dataclass
class OccupancyPrediction(TensorFields):
    """Labels at inference, logits in training."""

    labels: UInt8[Tensor, "*n x y z"] | None = None  # FREE_LABEL, or class index + 1
    occupied_logits: Float[Tensor, "*n x y z"] | None = None
    class_logits: Float[Tensor, "*n x y z classes"] | None = None
    bev_logits: Float[Tensor, "*n x y classes"] | None = None  # whether each column contains each class


def _compute_bev_shape(grid: VoxelGrid) -> tuple[int, int]:
    return math.ceil(grid.shape[0] / _BEV_STRIDE), math.ceil(grid.shape[1] / _BEV_STRIDE)


class DeformableLifting(nn.Module):
    """As in BEVFormer, each BEV cell samples the cameras around evenly spaced points of its pillar."""

    pillars: Tensor

    def __init__(self, config: ModelConfig, grid: VoxelGrid) -> None:
        super().__init__()
        width = config.decoder_width
        self.bev_shape = _compute_bev_shape(grid)
        cell_size = _BEV_STRIDE * grid.voxel_size
        spacing = torch.tensor([cell_size, cell_size, grid.extent[2] / _PILLAR_POINT_COUNT])
        unit_pillars = VoxelGrid((0, 0, 0), 1.0, (*self.bev_shape, _PILLAR_POINT_COUNT)).compute_centres().flatten(0, 1)
        self.register_buffer("pillars", torch.tensor(grid.origin) + unit_pillars * spacing, persistent=False)
        self.place = PositionEmbedding(width)
        offset_count = 2 if config.deformable else 0
        self.layers = nn.ModuleList(
            DecoderLayer(width, _PILLAR_POINT_COUNT, offset_count, initial_radius=cell_size / 2)
            for _ in range(config.bev_layers)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, pyramid: PyramidFeatures, vehicle_from_grid: Float[Tensor, "n 4 4"]) -> Float[Tensor, "n d x y"]:
        anchors = transform_points(vehicle_from_grid[:, None, None], self.pillars)
        position_embedding = self.place(anchors.mean(2))
        queries = position_embedding.float()
        for layer in self.layers:
            queries = layer(queries, position_embedding, anchors, pyramid)
        return self.norm(queries).unflatten(1, self.bev_shape).movedim(-1, 1)


class LiftSplat(nn.Module):
    """Lift-Splat-Shoot (LSS), as an ablation: each pixel's features are distributed along its ray by depth."""

    def __init__(self, config: ModelConfig, grid: VoxelGrid) -> None:
        super().__init__()
        width = config.decoder_width
        self.bev_shape = _compute_bev_shape(grid)
        coarse_shape = (*self.bev_shape, math.ceil(grid.shape[2] / _BEV_STRIDE))
        self.coarse_grid = VoxelGrid(grid.origin, _BEV_STRIDE * grid.voxel_size, coarse_shape)
        farthest_corner = (max(abs(grid.origin[axis]), abs(grid.origin[axis] + grid.extent[axis])) for axis in (0, 1))
        self.max_depth = math.hypot(*farthest_corner)
        self.predict = nn.Linear(width, _DEPTH_BIN_COUNT + width // 4)
        self.refine = nn.Sequential(make_conv_block(width // 4, width), make_conv_block(width, width))

    def forward(self, pyramid: PyramidFeatures, vehicle_from_grid: Float[Tensor, "n 4 4"]) -> Float[Tensor, "n d x y"]:
        frame_count, _, row_count, column_count, _ = pyramid.levels[1].shape
        raw = self.predict(pyramid.levels[1]).float()
        depths = torch.linspace(1, self.max_depth, _DEPTH_BIN_COUNT, device=raw.device)[:, None]
        camera_points = pyramid.camera.resize(column_count, row_count).compute_rays()[..., None, :] * depths
        vehicle_points = transform_points(pyramid.vehicle_from_camera[:, :, None, None, None], camera_points)
        grid_points = transform_points(invert_pose(vehicle_from_grid)[:, None], vehicle_points.flatten(1, -2))
        cells, is_inside = self.coarse_grid.locate_points(grid_points)
        depth_weights = raw[..., :_DEPTH_BIN_COUNT].softmax(-1) * is_inside.view(*raw.shape[:-1], -1)
        point_features = (depth_weights[..., None] * raw[..., None, _DEPTH_BIN_COUNT:]).flatten(1, -2)
        cell_indices = (cells[..., 0] * self.bev_shape[1] + cells[..., 1]) * is_inside
        bev = point_features.new_zeros(frame_count, math.prod(self.bev_shape), point_features.shape[-1])
        bev = bev.scatter_add(1, cell_indices[..., None].expand_as(point_features), point_features)
        return self.refine(bev.unflatten(1, self.bev_shape).movedim(-1, 1))


class OccupancyHead(RuntimeConfigurable):
    def __init__(self, config: ModelConfig, spec: LabelSpec) -> None:
        super().__init__()
        assert spec.grid is not None
        self.grid = spec.grid
        width = config.decoder_width
        class_count = len(spec.occupancy_classes)
        lifting_class = DeformableLifting if config.lifting == "deformable" else LiftSplat
        self.lifting = lifting_class(config, spec.grid)
        self.upsample = nn.Sequential(
            make_conv_block(width, width),
            nn.ConvTranspose2d(width, width, 2, 2),
            make_conv_block(width, width),
            nn.ConvTranspose2d(width, width // 2, 2, 2),
            make_conv_block(width // 2, width // 2),
        )
        self.occupied = nn.Linear(width // 2, spec.grid.shape[2])
        self.classify = nn.Linear(width // 2, spec.grid.shape[2] * class_count)
        self.classify_bev = nn.Linear(width // 2, class_count)

    def forward(self, pyramid: PyramidFeatures, vehicle_from_grid: Float[Tensor, "n 4 4"]) -> OccupancyPrediction:
        return self.runtime.run_function(OccupancyHead._decode_voxels, self, self.lifting(pyramid, vehicle_from_grid))

    def _decode_voxels(self, coarse_bev: Float[Tensor, "n d x y"]) -> OccupancyPrediction:
        size_x, size_y, size_z = self.grid.shape
        bev = self.upsample(coarse_bev).movedim(1, -1)[:, :size_x, :size_y]
        occupied_logits = self.occupied(bev)
        class_logits = self.classify(bev).unflatten(-1, (size_z, -1))
        if self.training:
            return OccupancyPrediction(None, occupied_logits, class_logits, self.classify_bev(bev))
        labels = (class_logits.argmax(-1) + 1) * (occupied_logits > 0)
        return OccupancyPrediction(labels.to(torch.uint8))
