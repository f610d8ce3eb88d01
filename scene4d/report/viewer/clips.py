"""The viewer of clips that Foundation4D predicted. Only the selected timestamp is read from disk."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from scene4d.f4d.clips.clip import PredictedClip
from scene4d.f4d.clips.gaussian_scene import GaussianScene
from scene4d.geometry.boxes import Boxes
from scene4d.geometry.se3_torch import invert_pose, make_pose, yaw_to_rotation
from scene4d.io.driving import FREE_LABEL, IGNORE_LABEL
from scene4d.report.boxes import MIN_DRAWN_SCORE, filter_tracks
from scene4d.report.colours import TRAJECTORY_COLOUR, get_palette_colours, make_label_colours
from scene4d.report.plots import make_legend
from scene4d.report.viewer.base import Viewer
from scene4d.report.viewer.canvas import DEFAULT_BUDGET

_MAX_RANGE_M = 80.0
_TRACK_HISTORY_S = 3.0
_POINT_SIZE_RANGE_M = 15  # a point is as large as a pixel at this range
_FRUSTUM_SIZE_M = 0.8
_MIN_PLAYBACK_INTERVAL_S = 0.02
_MAX_PLAYBACK_INTERVAL_S = 1.0


class ClipViewer(Viewer):
    """Shows one of the clips in `clip_directories` at a time. `min_score` is the initial filter of the tracks."""

    def __init__(
        self,
        title: str,
        clip_directories: Sequence[Path],
        port: int | None = None,
        budget: int = DEFAULT_BUDGET,
        min_score: float = MIN_DRAWN_SCORE,
    ) -> None:
        clip = PredictedClip.open(clip_directories[0])  # a damaged clip is reported before the server starts
        super().__init__(title, port, budget)
        self._clip_directories = {directory.name: directory for directory in clip_directories}
        clip_names = list(self._clip_directories)
        self._clip_dropdown = self.bind_control(self.gui.add_dropdown("Clip", clip_names, visible=len(clip_names) > 1))
        self._time_slider = self.bind_control(self.gui.add_slider("Time", 0, 1, 1, 0, hint="The timestamp's index"))
        self._play_checkbox = self.bind_control(self.gui.add_checkbox("Play", False))
        self._follow_checkbox = self.bind_control(self.gui.add_checkbox("Follow vehicle", True))
        self._last_draw_time = time.monotonic()
        self._tracks_min_score: float | None = None  # by which `_tracks` were filtered
        self._set_clip(clip, clip_names[0])
        self.set_status("time", [])

        optional_layers = {
            "Points": ("depth", self._draw_points),
            "Tracks": ("boxes", self._draw_tracks),
            "Occupancy": ("occupancy", self._draw_occupancy),
            "Gaussians": ("gaussians", self._draw_gaussians),
        }
        self._layers: dict[str, Callable[[int], None]] = {"Cameras": self._draw_cameras}
        self._layers |= {name: draw for name, (output, draw) in optional_layers.items() if clip.has_output(output)}
        surface_layer = "Points" if "Points" in self._layers else "Occupancy"
        for name in self._layers:
            self.add_layer_checkbox(name, name in ("Cameras", "Tracks", surface_layer))
        hint = "Hides the tracks whose mean score is lower"
        slider = self.gui.add_slider(
            "Track score", 0.0, 1.0, 0.01, min_score, hint=hint, visible="Tracks" in self._layers
        )
        self._score_slider = self.bind_control(slider)
        self.canvas.set_initial_camera((-20.0, 0.0, 16.0), (6.0, 0.0, 0.0))
        self.request_redraw()

    def draw(self) -> None:
        """Draw the selected timestamp, and advance the slider during playback."""
        if (selected_name := self._clip_dropdown.value) != self._clip_name:
            self._set_clip(PredictedClip.open(self._clip_directories[selected_name]), selected_name)
        if (min_score := self._score_slider.value) != self._tracks_min_score:
            self._tracks = filter_tracks(self.clip.tracks, min_score)
            self._tracks_min_score = min_score
        timeline = self.clip.timeline
        index = min(max(int(self._time_slider.value), 0), len(self.clip) - 1)
        with self.server.atomic():
            self.update_layer("Path", self._clip_name, self._draw_trajectory)
            for name, draw in self._layers.items():
                cache_key = self._clip_name, index, name == "Tracks" and min_score
                self.update_layer(name, cache_key, partial(draw, index))
            if self._follow_checkbox.value:
                world_from_vehicle = timeline.world_from_vehicle[index]
                yaw = world_from_vehicle[1, 0].atan2(world_from_vehicle[0, 0])
                world_from_view = make_pose(yaw_to_rotation(yaw), world_from_vehicle[:3, 3] - self._origin)
                self.canvas.set_world_pose(invert_pose(world_from_view).numpy())
            self.canvas.update_labels(self.viewpoint)
        times = timeline.label_times - timeline.label_times[0]
        self.set_status(
            "time",
            [f"{self.clip.name}: {times[index]:.2f} of {times[-1]:.2f} s"],
            [("vehicle's path", TRAJECTORY_COLOUR)],
        )
        if self._play_checkbox.value and len(self.clip) > 1:
            self._advance_playback(times, index)
        self._last_draw_time = time.monotonic()

    def _set_clip(self, clip: PredictedClip, name: str) -> None:
        self.clip = clip
        self._clip_name = name
        self._tracks = clip.tracks
        self._tracks_min_score = None
        self._origin: Tensor = clip.timeline.world_from_vehicle[0, :3, 3]  # subtracted, as the browser has float32
        camera = clip.camera
        budget_per_camera = max(self.canvas.budget // len(clip.camera_names), 1)
        self._stride = 1
        while math.ceil(camera.width / self._stride) * math.ceil(camera.height / self._stride) > budget_per_camera:
            self._stride += 1
        self._scene = GaussianScene(clip, sources=1, stride=self._stride) if clip.has_output("gaussians") else None
        self._time_slider.value = 0
        self._time_slider.max = max(len(clip) - 1, 1)

    def _advance_playback(self, times: Tensor, index: int) -> None:
        """Move on in real time, skipping the timestamps that have passed while drawing."""
        elapsed = time.monotonic() - self._last_draw_time
        due_index = int(torch.searchsorted(times, times[index] + min(elapsed, _MAX_PLAYBACK_INTERVAL_S)))
        next_index = min(max(index + 1, due_index), len(times) - 1)
        delay = float(times[next_index] - times[index]) - elapsed
        time.sleep(min(max(delay, _MIN_PLAYBACK_INTERVAL_S), _MAX_PLAYBACK_INTERVAL_S))
        if self._play_checkbox.value and self._time_slider.value == index:
            self._time_slider.value = next_index if next_index > index else 0

    def _subtract_origin(self, points: Tensor) -> np.ndarray:
        return (points - self._origin).numpy()

    def _recentre_poses(self, poses: Tensor) -> np.ndarray:
        return make_pose(poses[..., :3, :3], poses[..., :3, 3] - self._origin).numpy()

    def _draw_trajectory(self) -> None:
        positions = self.clip.timeline.world_from_camera[:, 0, :3, 3]
        self.canvas.add_polyline(self._subtract_origin(positions), TRAJECTORY_COLOUR)

    def _draw_cameras(self, index: int) -> None:
        poses = self._recentre_poses(self.clip.timeline.world_from_camera[index])
        images = self.clip.read_images(index).numpy() if self.clip.has_output("depth") else [None] * len(poses)
        for camera_index, (pose, image) in enumerate(zip(poses, images, strict=True)):
            self.canvas.add_frustum(pose, self.clip.camera[camera_index], image, _FRUSTUM_SIZE_M)

    def _draw_points(self, index: int) -> None:
        stride = self._stride
        depth_maps = self.clip.read_depth_maps(index)
        points = depth_maps.unproject(self.clip.timeline.world_from_camera[index : index + 1], stride)[0]
        colours = self.clip.read_images(index)[:, ::stride, ::stride]
        is_near_foreground = depth_maps.compute_foreground_mask() & (depth_maps.depth < _MAX_RANGE_M)
        is_drawn = is_near_foreground[0, :, ::stride, ::stride] & points.isfinite().all(-1)
        size = _POINT_SIZE_RANGE_M * stride / float(depth_maps.camera.intrinsics[:, 0].median())
        self.canvas.add_points(self._subtract_origin(points[is_drawn]), colours[is_drawn].numpy(), size)

    def _draw_tracks(self, index: int) -> None:
        """Draw boxes with their headings, their recent paths, and labels, of which the nearest take priority."""
        timeline = self.clip.timeline
        boxes = self._tracks[index]
        colours = get_palette_colours(boxes.track.numpy())
        corners = self._subtract_origin(boxes.compute_corners())
        top_centres = corners[:, 1::2].mean(1)
        front_top_centres = corners[:, 5::2].mean(1)
        self.canvas.add_boxes(corners, colours)
        self.canvas.add_lines(np.stack([top_centres, front_top_centres], 1), colours, 2)

        first_index = int(torch.searchsorted(timeline.label_times, timeline.label_times[index] - _TRACK_HISTORY_S))
        history = Boxes.cat(self._tracks[first_index : index + 1])
        history = history[history.track.argsort(stable=True)]
        is_segment = (history.track[1:] == history.track[:-1]) & torch.isin(history.track[1:], boxes.track)
        rows = is_segment.nonzero()[:, 0]
        endpoints = self._subtract_origin(torch.stack([history.centre[rows], history.centre[rows + 1]], 1))
        self.canvas.add_lines(endpoints, get_palette_colours(history.track[rows].numpy()), 2)

        distances = (boxes.centre - timeline.world_from_vehicle[index, :3, 3]).norm(dim=1)
        for row, distance in enumerate(distances.tolist()):
            class_name = self.clip.spec.box_classes[boxes.label[row]]
            self.canvas.add_label(f"{class_name} {int(boxes.track[row])}", top_centres[row], -distance)
        counts = f"{len(corners)} of {len(self.clip.tracks[index].score)}"
        self.set_status("Tracks", [f"{counts} tracks have a mean score of at least {self._tracks_min_score:g}."])

    def _draw_occupancy(self, index: int) -> None:
        grid = self.clip.spec.grid
        assert grid is not None
        voxel_labels = self.clip.read_occupancy(index).numpy()
        is_occupied = (voxel_labels != FREE_LABEL) & (voxel_labels != IGNORE_LABEL)
        labels = voxel_labels[is_occupied]
        scale = float(self.clip.timeline.scale[index])
        centres = (grid.origin + (np.argwhere(is_occupied) + 0.5) * grid.voxel_size) * scale
        world_from_grid = self._recentre_poses(self.clip.compute_world_from_grid()[index])
        colours = make_label_colours(self.clip.spec.occupancy_classes)
        self.canvas.add_voxels(centres, colours[labels], grid.voxel_size * scale, world_from_grid)
        legend = make_legend(labels, ("free", *self.clip.spec.occupancy_classes), colours)
        self.set_status("Occupancy", [], legend)

    def _draw_gaussians(self, index: int) -> None:
        assert self._scene is not None
        timeline = self.clip.timeline
        gaussians = self._scene.compute_gaussians_at(float(timeline.label_times[index]))
        distances = (gaussians.means - timeline.world_from_vehicle[index, :3, 3]).norm(dim=1)
        gaussians = gaussians[distances < _MAX_RANGE_M]
        self.canvas.add_gaussians(gaussians.replace(means=(gaussians.means - self._origin).float()))
