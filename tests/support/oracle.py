"""A fake Foundation4D that returns a dataset's ground truth, so that everything after the model can be checked."""

from types import SimpleNamespace

import torch

from scene4d.f4d.heads.dense import DensePrediction
from scene4d.f4d.heads.gaussians import downsample_colours
from scene4d.f4d.heads.occupancy import OccupancyPrediction
from scene4d.f4d.prediction import Prediction
from scene4d.geometry.gaussians import GaussianAttributes
from scene4d.io.driving import SKY_CLASS

SKY_DEPTH_M = 100


class OracleModel(torch.nn.Module):
    tasks = ("geo", "det", "occ", "gs")

    def __init__(self, source, image_size=(56, 112), window_scales=()):
        """`window_scales` multiply all lengths of the first windows, as a model with scale errors would."""
        super().__init__()
        self.source = source
        self.spec = source.spec
        self.architecture = SimpleNamespace(image_size=image_size)
        self.device_marker = torch.nn.Parameter(torch.zeros(1))
        self.encoded_timestamp_count = 0
        self.window_scales = list(window_scales)

    def encode(self, images):
        self.encoded_timestamp_count += images.shape[1]
        return images

    def forward(self, batch, features, poses, rig):
        assert torch.equal(features, batch.images)
        assert batch.world_from_camera is batch.world_from_vehicle is batch.depth is batch.occupancy is None
        sample = self.source.load(int(batch.clip), batch.frames[0].tolist(), self.architecture.image_size)
        scale = self.window_scales.pop(0) if self.window_scales else 1.0
        sample.world_from_camera[..., :3, 3] *= scale
        sample.world_from_vehicle[..., :3, 3] *= scale
        boxes = sample.boxes.replace(
            centre=sample.boxes.centre * scale,
            size=sample.boxes.size * scale,
            velocity=sample.boxes.velocity * scale,
            track=torch.full_like(sample.boxes.track, -1),
        )
        is_foreground = sample.depth > 0
        depth = scale * sample.depth.where(is_foreground, SKY_DEPTH_M)
        colours = downsample_colours(sample.images)
        ones = torch.ones_like(colours)
        pixel_size = depth / sample.dense_camera.intrinsics[:, 0, None, None]
        semantics = sample.semantics.where(is_foreground, SKY_CLASS)
        prediction = Prediction(
            dense=DensePrediction(depth, ones[..., 0], ones, ones[..., 0], semantics),
            gaussians=GaussianAttributes(
                scales=0.4 * pixel_size[..., None] * ones,
                rotations=torch.tensor([1.0, 0, 0, 0]).expand(*depth.shape, 4),
                opacities=0.95 * is_foreground,
                colours=colours,
                normals=ones,
            ),
            occupancy=OccupancyPrediction(sample.occupancy),
            boxes=boxes,
            world_from_camera=sample.world_from_camera,
            world_from_vehicle=sample.world_from_vehicle,
            sky=colours[~is_foreground].mean(0).view(3, 1, 1).expand(6, 3, 2, 2),
            colour_response=torch.eye(3, 4).expand(len(sample.vehicle_from_camera), 3, 4),
        )
        return prediction[None].to(self.device_marker.device)
