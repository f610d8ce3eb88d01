"""A clip's Gaussians, with moving actors bound to its tracks, rendered from any camera at any time."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from scene4d.f4d.actors import assign_points_to_boxes, extrapolate_boxes, match_tracks, move_actors
from scene4d.f4d.clips.clip import PredictedClip
from scene4d.f4d.rendering import compute_temporal_weights, render_scene
from scene4d.geometry.boxes import Boxes
from scene4d.geometry.cameras import Camera
from scene4d.geometry.gaussians import Gaussians
from scene4d.geometry.se3_torch import invert_pose
from scene4d.utils.errors import UserError

_MIN_ACTOR_SPEED = 0.5  # m/s. Slower tracks stay in the static layer, where their jitter does no harm.
_MIN_OPACITY = 1 / 255


@dataclass
class GaussianLayer:
    """One timestamp's Gaussians, in the world frame."""

    static: Gaussians
    dynamic: Gaussians
    actor_indices: Int64[Tensor, "dynamic"]  # into `actors`
    actors: Boxes  # each moving track at each camera's exposure
    exposure_times: Float[Tensor, "actors"]


class GaussianScene:
    """The Gaussians of `clip`, read on demand, so that memory does not grow with its length.

    Attributes:
        source_indices: The timestamps whose Gaussians were kept.
    """

    def __init__(
        self, clip: PredictedClip, sources: int = 3, device: torch.device | str = "cpu", stride: int = 1
    ) -> None:
        """A view uses the `sources` nearest of those timestamps, and every `stride`-th row and column of them."""
        if not clip.has_output("gaussians"):
            raise UserError("This checkpoint has no Gaussian head. Train with tasks=all.")
        self.clip = clip
        self.source_count = sources
        self.device = torch.device(device)
        self.stride = stride
        locations = enumerate(map(clip.get_window_and_row, range(len(clip))))
        self.source_indices = torch.tensor([index for index, (window, row) in locations if window.has_gaussians(row)])
        self._cached_layers: dict[int, GaussianLayer] = {}

    def read_layer(self, index: int, stride: int = 1) -> GaussianLayer:
        """Read the Gaussians of one of `source_indices`. A `stride` gives fewer and larger ones."""
        timeline = self.clip.timeline
        window, row = self.clip.get_window_and_row(index)
        attributes = window.read_gaussians(row, self.device)
        depth = window.read_maps("depth", row, self.device).float() * float(timeline.scale[index])
        gaussians = Gaussians(
            means=window.camera.to(self.device).compute_rays() * depth[..., None],
            scales=attributes.scales.float() * float(stride * timeline.scale[index]),
            rotations=attributes.rotations,
            opacities=attributes.opacities,
            colours=attributes.colours,
            normals=attributes.normals,
        )
        gaussians = gaussians[:, ::stride, ::stride].map(lambda field: field.float().flatten(1, 2))
        gaussians = gaussians.transform(timeline.world_from_camera[index, :, None].float().to(self.device))

        actors, actor_indices = assign_points_to_actors(self.clip, index, gaussians.means)
        camera_count, actor_count = actors.label.shape
        is_visible = gaussians.opacities > _MIN_OPACITY
        is_dynamic = is_visible & (actor_indices >= 0)
        flat_actor_indices = actor_indices + actor_count * torch.arange(camera_count, device=self.device)[:, None]
        return GaussianLayer(
            static=gaussians[is_visible & ~is_dynamic],
            dynamic=gaussians[is_dynamic],
            actor_indices=flat_actor_indices[is_dynamic],
            actors=actors.map(lambda field: field.flatten(0, 1)),
            exposure_times=timeline.times[index].repeat_interleave(actor_count),
        )

    def compute_gaussians_at(self, time: float, excluded_index: int | None = None) -> Gaussians:
        """Return the scene at `time` in the world frame, without timestamp `excluded_index` if there is any other."""
        label_times = self.clip.timeline.label_times
        candidates = self.source_indices
        if excluded_index is not None and len(candidates) > 1:
            candidates = candidates[candidates != excluded_index]
        indices = candidates[(label_times[candidates] - time).abs().argsort(stable=True)[: self.source_count]]
        self._cached_layers = {
            index: self._cached_layers.get(index) or self.read_layer(index, self.stride) for index in indices.tolist()
        }
        tracks = self.clip.interpolate_tracks(time)
        weights = compute_temporal_weights(label_times[indices], time).tolist()
        parts = []
        for layer, weight in zip(self._cached_layers.values(), weights, strict=True):
            dynamic = layer.dynamic
            if len(dynamic):
                # An actor follows its track, or keeps its velocity if the track has ended.
                targets = match_tracks(extrapolate_boxes(layer.actors, time - layer.exposure_times), tracks)
                dynamic = move_actors(dynamic, layer.actor_indices, layer.actors, targets)
            parts += [part.replace(opacities=part.opacities * weight) for part in (layer.static, dynamic)]
        return Gaussians.cat(parts)

    @torch.inference_mode()
    def render(
        self,
        time: float,
        camera: Camera,
        world_from_camera: Float[Tensor, "v 4 4"],
        rig_camera_indices: Sequence[int] | None = None,
        excluded_index: int | None = None,
    ) -> Float[Tensor, "v height width 3"]:
        """Render RGB images in 0..1.

        Args:
            time: Seconds from the clip's first exposure.
            camera: [v].
            world_from_camera: In the clip's world frame.
            rig_camera_indices: For each view, the rig's camera whose colour response it takes. None applies none.
            excluded_index: A timestamp whose Gaussians are left out.
        """
        index = self.clip.timeline.find_nearest_index(time)
        window, row = self.clip.get_window_and_row(index)
        # The sky's cubemap lies along the axes of its window, so the view is rendered in that frame.
        reference_from_world = invert_pose(self.clip.timeline.world_from_camera[index, 0])
        window_from_world = window.read("world_from_camera", row)[0] @ reference_from_world
        window_from_camera = (window_from_world @ world_from_camera.cpu().double()).float().to(self.device)
        gaussians = self.compute_gaussians_at(time, excluded_index).transform(window_from_world.float().to(self.device))
        if rig_camera_indices:
            colour_response = window.read("colour_response")[list(rig_camera_indices)]
        else:
            colour_response = torch.eye(3, 4).expand(len(world_from_camera), 3, 4)
        sky = window.read("sky").to(self.device)
        camera = camera.to(self.device)
        return render_scene(gaussians, sky, colour_response.to(self.device), camera, window_from_camera).colour

    def render_rig(
        self, time: float, camera_indices: Sequence[int], shift: Sequence[float] = (0, 0, 0), zoom: float = 1.0
    ) -> Float[Tensor, "v height width 3"]:
        """Render the rig's cameras at `time`, moved by `shift` metres (forward, left, up) and scaled by `zoom`."""
        timeline = self.clip.timeline
        camera = self.clip.camera[list(camera_indices)]
        camera = camera.resize(max(round(camera.width * zoom), 1), max(round(camera.height * zoom), 1))
        world_from_camera = torch.stack([self.clip.camera_at(index, time) for index in camera_indices])
        vehicle_rotation = timeline.world_from_vehicle[timeline.find_nearest_index(time), :3, :3]
        world_from_camera[:, :3, 3] += vehicle_rotation @ vehicle_rotation.new_tensor(shift)
        return self.render(time, camera, world_from_camera, camera_indices)

    def render_leave_one_out(self, index: int) -> Float[Tensor, "c height width 3"]:
        """Render timestamp `index` from the Gaussians of other timestamps, each camera at its own exposure time."""
        timeline = self.clip.timeline
        images = []
        for camera_index, time in enumerate(timeline.times[index].tolist()):
            camera = self.clip.camera[[camera_index]]
            world_from_camera = timeline.world_from_camera[index, [camera_index]]
            images.append(self.render(time, camera, world_from_camera, [camera_index], excluded_index=index))
        return torch.cat(images)


def assign_points_to_actors(
    clip: PredictedClip, index: int, points: Float[Tensor, "c p 3"]
) -> tuple[Boxes, Int64[Tensor, "c p"]]:
    """Return the moving tracks [c, k] at each camera's exposure, and which of them holds each world point, or -1."""
    boxes = clip.tracks[index]
    boxes = boxes[boxes.velocity.norm(dim=-1) > _MIN_ACTOR_SPEED]
    exposure_delays = clip.timeline.times[index] - clip.timeline.label_times[index]
    actors = Boxes.stack([extrapolate_boxes(boxes, delay) for delay in exposure_delays])
    device_actors = actors.map(lambda field: field.float() if field.is_floating_point() else field).to(points.device)
    actor_indices = [
        assign_points_to_boxes(camera_points.float(), device_actors[camera_index])
        for camera_index, camera_points in enumerate(points)
    ]
    return actors, torch.stack(actor_indices)
