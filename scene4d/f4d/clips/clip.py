"""A predicted clip in one world frame: its trajectory and tracks in memory, and everything dense read on demand."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from jaxtyping import Float64, Int64, UInt8
from torch import Tensor

from scene4d.f4d.actors import extrapolate_boxes
from scene4d.f4d.clips.assembly import RigTrajectory
from scene4d.f4d.clips.store import StoredWindow, TensorFile, serialise_boxes
from scene4d.f4d.clips.window import DepthMaps
from scene4d.geometry.boxes import Boxes
from scene4d.geometry.cameras import Camera
from scene4d.geometry.se3_torch import interpolate_poses, invert_pose, make_pose
from scene4d.geometry.tensors import TensorFields
from scene4d.io.driving import LabelSpec
from scene4d.io.files import wrap_read_errors
from scene4d.tracking.postprocess import interpolate_boxes
from scene4d.utils.errors import UserError

CLIP_FILE_NAME = "clip.safetensors"


@dataclass
class ClipTimeline(TensorFields):
    """One entry for each of a clip's n timestamps. Times are seconds from the clip's first exposure."""

    frames: Int64[Tensor, "n"]  # indices into the dataset's clip
    window: Int64[Tensor, "n"]  # the index of the window that holds the timestamp
    row: Int64[Tensor, "n"]  # its index within that window
    times: Float64[Tensor, "n c"]  # exposure times
    label_times: Float64[Tensor, "n"]  # of boxes, occupancy and `world_from_vehicle`
    world_from_camera: Float64[Tensor, "n c 4 4"]
    world_from_vehicle: Float64[Tensor, "n 4 4"]
    scale: Float64[Tensor, "n"]  # the factor that stitching applies to the window's lengths

    @classmethod
    def from_windows(cls, windows: Sequence[StoredWindow], trajectory: RigTrajectory) -> Self:
        """Join the windows' new timestamps. The vehicle keeps its pose relative to the reference camera."""

        def read_new_rows(name: str) -> Tensor:
            return torch.cat([window.read_new_rows(name) for window in windows])

        rows = [torch.arange(window.first_new_row, len(window.read("frames"))) for window in windows]
        reference_from_window = invert_pose(read_new_rows("world_from_camera")[:, 0])
        reference_from_vehicle = reference_from_window @ read_new_rows("world_from_vehicle")
        scaled_translation = reference_from_vehicle[:, :3, 3] * trajectory.depth_scale[:, None]
        reference_from_vehicle = make_pose(reference_from_vehicle[:, :3, :3], scaled_translation)
        return cls(
            frames=read_new_rows("frames"),
            window=torch.repeat_interleave(torch.tensor([len(window_rows) for window_rows in rows])),
            row=torch.cat(rows),
            times=trajectory.times,
            label_times=read_new_rows("label_times"),
            world_from_camera=trajectory.world_from_camera,
            world_from_vehicle=trajectory.world_from_camera[:, 0] @ reference_from_vehicle,
            scale=trajectory.depth_scale,
        )

    def find_nearest_index(self, time: float) -> int:
        """Return the index of the timestamp whose label time is nearest to `time`."""
        return int((self.label_times - time).abs().argmin())


@dataclass
class PredictedClip:
    """The result of `scene4d predict` for one clip. An `index` is that of a timestamp in `timeline`."""

    name: str
    start_us: int  # the first exposure on the dataset's clock
    camera_names: Sequence[str]
    spec: LabelSpec
    windows: Sequence[StoredWindow]
    timeline: ClipTimeline
    tracks: list[Boxes]  # by timestamp, in the world frame
    stitch_fallback_count: int = 0  # see `Assembler`

    @classmethod
    def open(cls, directory: Path | str) -> Self:
        """Open the clip that `scene4d predict` wrote to `directory`. Its windows must still exist."""
        directory = Path(directory).expanduser()
        file = TensorFile(directory / CLIP_FILE_NAME)
        with wrap_read_errors(file.path, "a clip from `scene4d predict`"):
            metadata = file.metadata
            windows = [StoredWindow(directory / path) for path in metadata["windows"]]
            for window, checksum in zip(windows, metadata.get("window_checksums", ()), strict=False):
                if window.checksum != checksum:
                    raise UserError(f"{window.path} has been replaced since {file.path} was assembled from it.")
            timeline = ClipTimeline(
                frames=file.read("timeline.frames"),
                window=file.read("timeline.window"),
                row=file.read("timeline.row"),
                times=file.read("timeline.times"),
                label_times=file.read("timeline.label_times"),
                world_from_camera=file.read("timeline.world_from_camera"),
                world_from_vehicle=file.read("timeline.world_from_vehicle"),
                scale=file.read("timeline.scale"),
            )
            boxes = file.read_boxes("tracks")
            rows_by_timestamp = torch.arange(len(boxes.label)).split(file.read("tracks.counts").tolist())
            return cls(
                name=metadata["name"],
                start_us=metadata["start_us"],
                camera_names=metadata["camera_names"],
                spec=LabelSpec.from_dict(metadata["spec"]),
                windows=windows,
                timeline=timeline,
                tracks=[boxes[rows] for rows in rows_by_timestamp],
                stitch_fallback_count=metadata.get("stitch_fallback_count", 0),
            )

    def save(self, directory: Path) -> None:
        """Write `clip.safetensors`, which refers to the windows by relative paths."""
        metadata = {
            "name": self.name,
            "start_us": self.start_us,
            "camera_names": self.camera_names,
            "spec": self.spec.to_dict(),
            "windows": [os.path.relpath(window.path.resolve(), directory.resolve()) for window in self.windows],
            "window_checksums": [window.checksum for window in self.windows],
            "stitch_fallback_count": self.stitch_fallback_count,
        }
        tensors = {
            "timeline.frames": self.timeline.frames,
            "timeline.window": self.timeline.window,
            "timeline.row": self.timeline.row,
            "timeline.times": self.timeline.times,
            "timeline.label_times": self.timeline.label_times,
            "timeline.world_from_camera": self.timeline.world_from_camera,
            "timeline.world_from_vehicle": self.timeline.world_from_vehicle,
            "timeline.scale": self.timeline.scale,
            "tracks.counts": torch.tensor([len(boxes.label) for boxes in self.tracks]),
            **serialise_boxes("tracks", Boxes.cat(self.tracks)),
        }
        TensorFile.write(directory / CLIP_FILE_NAME, tensors, metadata)

    def is_saved_in(self, directory: Path) -> bool:
        """Return whether `directory` holds a clip that was assembled from these same windows."""
        path = directory / CLIP_FILE_NAME
        if not path.exists():
            return False
        stored_checksums = TensorFile(path).metadata.get("window_checksums", [None] * len(self.windows))
        return stored_checksums == [window.checksum for window in self.windows]

    def __len__(self) -> int:
        return len(self.timeline.frames)

    @property
    def camera(self) -> Camera:
        """The cameras [c] of the dense outputs, at half the model's image size."""
        return self.windows[0].camera

    def has_output(self, name: str) -> bool:
        """Return whether the model predicted `depth`, `boxes`, `occupancy` or `gaussians`."""
        return any(tensor_name.partition(".")[0] == name for tensor_name in self.windows[0].names)

    def get_window_and_row(self, index: int) -> tuple[StoredWindow, int]:
        """Return where a timestamp's dense outputs are stored."""
        return self.windows[int(self.timeline.window[index])], int(self.timeline.row[index])

    def read_images(self, index: int) -> UInt8[Tensor, "c h w 3"]:
        """Read the recorded images, at the size of the depth maps. They are stored only with depth."""
        window, row = self.get_window_and_row(index)
        return window.read_maps("colours", row)

    def read_depth_maps(self, index: int) -> DepthMaps:
        """Read depth [1, c, h, w], at the scale of the clip's world."""
        window, row = self.get_window_and_row(index)
        depth_maps = window.read_depth_maps(slice(row, row + 1))
        depth_maps.depth *= float(self.timeline.scale[index])
        return depth_maps

    def read_detections(self, index: int) -> Boxes:
        """Read the model's boxes, in the vehicle frame and at their window's scale."""
        window, row = self.get_window_and_row(index)
        return window.read_boxes("boxes", row)

    def read_world_detections(self, index: int, min_score: float) -> Boxes:
        """Read the model's finite boxes with a score of at least `min_score`, in the world frame."""
        boxes = self.read_detections(index)
        is_finite = torch.cat([boxes.centre, boxes.size], -1).isfinite().all(-1)
        boxes = boxes[boxes.valid & is_finite & (boxes.score >= min_score)]
        return _scale_boxes(boxes, float(self.timeline.scale[index])).transform(self.timeline.world_from_vehicle[index])

    def read_occupancy(self, index: int) -> UInt8[Tensor, "x y z"]:
        """Read the occupancy labels, on `spec.grid` at its window's scale."""
        assert self.spec.grid is not None
        window, row = self.get_window_and_row(index)
        return window.read_occupancy(row).view(self.spec.grid.shape)

    def read_reference_poses(self) -> Float64[Tensor, "n c 4 4"] | None:
        """Read the dataset's `global_from_camera`, or return None if it has no poses."""
        if "true_poses" not in self.windows[0].names:
            return None
        return torch.cat([window.read_new_rows("true_poses") for window in self.windows])

    def compute_world_from_grid(self) -> Float64[Tensor, "n 4 4"]:
        """Return the pose of each timestamp's occupancy grid."""
        vehicle_from_grid = self.windows[0].read("vehicle_from_grid").double()
        scaled_translation = vehicle_from_grid[:3, 3] * self.timeline.scale[:, None]
        rotation = vehicle_from_grid[:3, :3].expand(len(self), 3, 3)
        return self.timeline.world_from_vehicle @ make_pose(rotation, scaled_translation)

    def compute_vehicle_frame_tracks(self, index: int) -> Boxes:
        """Return the tracked boxes in the frame and at the scale of `read_detections`."""
        boxes = self.tracks[index].transform(invert_pose(self.timeline.world_from_vehicle[index]))
        return _scale_boxes(boxes, 1 / float(self.timeline.scale[index]))

    def interpolate_tracks(self, time: float) -> Boxes:
        """Return the nearest timestamp's tracks at `time`. A track that ends there is extrapolated."""
        times = self.timeline.label_times
        index = self.timeline.find_nearest_index(time)
        boxes = self.tracks[index]
        extrapolated = extrapolate_boxes(boxes, time - times[index])
        neighbour_index = index + 1 if time > times[index] else index - 1
        if not 0 <= neighbour_index < len(self):
            return extrapolated
        neighbours = self.tracks[neighbour_index]
        is_same_track = boxes.track[:, None] == neighbours.track
        rows, neighbour_rows = is_same_track.nonzero().T
        alpha = (time - times[index]) / (times[neighbour_index] - times[index])
        interpolated = interpolate_boxes(boxes[rows], neighbours[neighbour_rows], alpha.expand(len(rows)))
        return Boxes.cat([interpolated, extrapolated[~is_same_track.any(1)]])

    def camera_at(self, camera: int, time: float) -> Float64[Tensor, "4 4"]:
        """Return `world_from_camera` of the camera with index `camera`, at `time` seconds from the clip's start."""
        times = self.timeline.times[:, camera]
        return interpolate_poses(self.timeline.world_from_camera[:, camera], times, times.new_tensor([time]))[0]


def _scale_boxes(boxes: Boxes, scale: float) -> Boxes:
    return boxes.replace(centre=boxes.centre * scale, size=boxes.size * scale, velocity=boxes.velocity * scale)
