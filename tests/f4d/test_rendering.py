import torch
import torch.nn.functional as F

from scene4d.datamodules.driving.window_datasets import ValidationWindowDataset, WindowConfig
from scene4d.datamodules.generated.street import Streets
from scene4d.f4d.evaluation import find_dynamic_pixels
from scene4d.f4d.heads.dense import DensePrediction
from scene4d.f4d.heads.gaussians import downsample_colours
from scene4d.f4d.prediction import Prediction
from scene4d.f4d.rendering import render_held_out
from scene4d.geometry.cubemaps import sample_cubemap, splat_cubemap
from scene4d.io.driving import SKY_CLASS
from tests.support import models


def make_ground_truth_prediction(batch):
    """Return an unbatched prediction with the true depth and poses, and an untrained head's Gaussians."""
    window = batch[0]
    head = models.make_model(["geo", "gs"]).eval().gaussians
    head.dpt.forward = lambda *_: torch.zeros(12, 14, 28, 56)
    depth = window.depth.where(window.depth > 0, 100)
    is_foreground = (window.semantics != SKY_CLASS).float()
    dense = DensePrediction(depth, depth, depth, depth, foreground_probability=is_foreground)
    cameras = window.dense_camera[None][[0, 0]].map(lambda field: field.flatten(0, 1))
    gaussians = head(None, None, window.images.flatten(0, 1), dense.map(lambda field: field.flatten(0, 1)), cameras)
    return Prediction(
        dense,
        gaussians.map(lambda field: field.unflatten(0, (2, 6))),
        world_from_camera=window.world_from_camera,
        world_from_vehicle=window.world_from_vehicle,
        world_from_held_out_camera=window.held_out.world_from_camera,
        sky=head.predict_sky(batch.images, 1 - is_foreground[None], batch.dense_camera, batch.world_from_camera)[0],
        colour_response=torch.eye(3, 4).expand(6, 3, 4),
    )


@torch.no_grad()
def test_true_geometry_renders_the_held_out_frames_and_actors_follow_their_boxes():
    config = WindowConfig((56, 112), 2, hold_out=True)
    batch = ValidationWindowDataset(Streets("val", val_scenes=2, frames=9), config)[2]
    window = batch[0]
    prediction = make_ground_truth_prediction(batch)

    def compute_squared_error(boxes, tracks):
        renderings = render_held_out(prediction.replace(boxes=boxes), window, tracks)
        colours = torch.stack([rendering.colour for rendering in renderings])
        return (colours - downsample_colours(window.held_out.images)).square().mean(-1)

    tracked_error = compute_squared_error(None, "reference")
    extrapolated_error = compute_squared_error(window.boxes, "predicted")
    static_error = compute_squared_error(None, "predicted")

    is_dynamic = find_dynamic_pixels(window.held_out)
    assert -10 * tracked_error.mean().log10() > 21
    for error in (tracked_error, extrapolated_error):
        assert error[is_dynamic].mean() < 0.7 * static_error[is_dynamic].mean()


def test_sampling_a_cubemap_returns_the_splatted_values():
    directions = F.normalize(torch.randn(1, 50_000, 3, generator=torch.manual_seed(0)), dim=-1)
    sums = splat_cubemap(directions, F.pad(directions, (0, 1), value=1), 16)[0]

    samples = sample_cubemap(sums[:, :3] / sums[:, 3:], 7 * directions[0])

    assert (samples - directions[0]).abs().max() < 0.07
