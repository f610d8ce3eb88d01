"""Rendering a window's Gaussians: the static scene, moving actors and the sky."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int64
from torch import Tensor

from scene4d.f4d.actors import MIN_ACTOR_SCORE, assign_points_to_boxes, extrapolate_boxes, match_tracks, move_actors
from scene4d.f4d.layers import disable_autocast
from scene4d.f4d.prediction import PoseSource, Prediction
from scene4d.geometry.boxes import Boxes
from scene4d.geometry.cameras import Camera
from scene4d.geometry.cubemaps import sample_cubemap
from scene4d.geometry.gaussians import Gaussians
from scene4d.geometry.se3_torch import invert_pose, rotate_vectors, transform_points
from scene4d.io.driving import DrivingSample
from scene4d.kernels import Rendering, render_gaussians

_OPACITY_DECAY_S = 0.1


def unproject_gaussians(
    prediction: Prediction, camera: Camera, world_from_camera: Float[Tensor, "t c 4 4"]
) -> Gaussians:
    """Return the [t, c, h, w] Gaussians of an unbatched prediction in the world frame, each at its exposure time.

    `camera` is [c], at the size of the dense outputs.
    """
    assert prediction.gaussians is not None and prediction.dense is not None
    means = camera.compute_rays() * prediction.dense.depth[..., None]
    return Gaussians(means=means, **vars(prediction.gaussians)).transform(world_from_camera[:, :, None, None])


def compute_temporal_weights(source_times: Float[Tensor, " t"], time: Tensor | float) -> Float[Tensor, " t"]:
    """Return the opacity factor of each source timestamp for a rendering at `time`, in seconds; 1 for the nearest.

    It decays exponentially, because errors in pose and depth grow with the time difference.
    """
    time_differences = (source_times - time).abs()
    return (-(time_differences - time_differences.min()) / _OPACITY_DECAY_S).exp()


def render_scene(
    gaussians: Gaussians,
    sky: Float[Tensor, "6 3 size size"],
    colour_response: Float[Tensor, "c 3 4"],
    camera: Camera,
    world_from_camera: Float[Tensor, "c 4 4"],
) -> Rendering:
    """Render [n] world-frame Gaussians over the sky cubemap: clip(M (splat + (1 - alpha) sky) + b) for each camera."""
    with disable_autocast(sky):
        parameters = (gaussians.means, gaussians.rotations, gaussians.scales, gaussians.opacities, gaussians.colours)
        splat = render_gaussians(*parameters, camera, invert_pose(world_from_camera))
        directions = rotate_vectors(world_from_camera[:, None, None, :3, :3], camera.compute_rays())
        scene_colour = splat.colour + (1 - splat.alpha[..., None]) * sample_cubemap(sky, directions)
        colour = transform_points(colour_response[:, None, None], scene_colour)
    return splat._replace(colour=colour.clamp(0, 1))


def render_held_out(prediction: Prediction, window: DrivingSample, tracks: PoseSource = "predicted") -> list[Rendering]:
    """Render an unbatched window at each of its held-out timestamps.

    With `tracks="reference"` each actor moves to its labelled box; otherwise each detection keeps its velocity.
    """
    assert window.held_out is not None and prediction.world_from_held_out_camera is not None
    assert prediction.world_from_camera is not None and prediction.world_from_vehicle is not None
    assert prediction.sky is not None and prediction.colour_response is not None
    camera = window.dense_camera
    pixel_gaussians = unproject_gaussians(prediction, camera, prediction.world_from_camera)
    source_gaussians = pixel_gaussians.map(lambda field: field.flatten(0, 3))
    boxes = window.boxes if tracks == "reference" else _select_confident_boxes(prediction.boxes)
    source_boxes = None
    if boxes is not None and boxes.label.numel():
        boxes = boxes.transform(prediction.world_from_vehicle)
        exposure_offsets = window.times - window.label_times[:, None]
        source_boxes = extrapolate_boxes(boxes[:, None], exposure_offsets[..., None])
        source_boxes = source_boxes.replace(yaw=source_boxes.yaw.expand(source_boxes.centre.shape[:-1]))
        actor_indices = _find_actor_indices(pixel_gaussians.means, source_boxes)

    renderings = []
    for view_index, world_from_camera in enumerate(prediction.world_from_held_out_camera):
        gaussians = source_gaussians
        if boxes is not None and source_boxes is not None:
            target_boxes = _compute_target_boxes(boxes, window, view_index, world_from_camera, tracks)
            gaussians = move_actors(gaussians, actor_indices, source_boxes, target_boxes[:, None])
        weights = compute_temporal_weights(window.label_times, window.held_out.label_times[view_index])
        gaussians = gaussians.replace(opacities=(pixel_gaussians.opacities * weights[:, None, None, None]).flatten())
        rendering = render_scene(gaussians, prediction.sky, prediction.colour_response, camera, world_from_camera)
        renderings.append(rendering)
    return renderings


def _select_confident_boxes(boxes: Boxes | None) -> Boxes | None:
    """Turn low-scoring boxes, which come last, into padding."""
    if boxes is None:
        return None
    is_confident = boxes.score > MIN_ACTOR_SCORE
    return boxes.replace(label=boxes.label.where(is_confident, -1))[:, : int(is_confident.sum(-1).max())]


def _find_actor_indices(means: Float[Tensor, "t c h w 3"], boxes: Boxes) -> Int64[Tensor, " t*c*h*w"]:
    """Return each Gaussian's index into the flattened [t, c, k] `boxes` of its own image, or -1."""
    box_indices = torch.stack(
        [assign_points_to_boxes(points.flatten(1, 2), boxes[timestamp]) for timestamp, points in enumerate(means)]
    )
    image_indices = torch.arange(box_indices[..., 0].numel(), device=means.device).view_as(box_indices[..., :1])
    return torch.where(box_indices < 0, -1, image_indices * boxes.label.shape[-1] + box_indices).flatten()


def _compute_target_boxes(
    boxes: Boxes, window: DrivingSample, view_index: int, world_from_camera: Tensor, tracks: PoseSource
) -> Boxes:
    """Move the [t, k] world-frame `boxes` to a held-out timestamp, each to the exposure of the camera facing it."""
    held_out = window.held_out
    assert held_out is not None
    label_time = held_out.label_times[view_index]
    boxes = extrapolate_boxes(boxes, label_time - window.label_times[:, None])
    if tracks == "reference" and held_out.boxes is not None and held_out.world_from_vehicle is not None:
        boxes = match_tracks(boxes, held_out.boxes[view_index].transform(held_out.world_from_vehicle[view_index]))
    directions = F.normalize(boxes.centre[..., None, :] - world_from_camera[:, :3, 3], dim=-1)
    facing_cameras = (directions * world_from_camera[:, :3, 2]).sum(-1).argmax(-1)
    return extrapolate_boxes(boxes, held_out.times[view_index][facing_cameras] - label_time)
