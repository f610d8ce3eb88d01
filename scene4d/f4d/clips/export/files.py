"""Trajectories, tracks, depth and occupancy in plain formats."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from jaxtyping import Float32
from PIL import Image
from torch import Tensor

from scene4d.f4d.clips.clip import PredictedClip
from scene4d.f4d.clips.window import compute_foreground_mask
from scene4d.io.depth_png import encode_depth
from scene4d.io.files import atomic_write
from scene4d.io.occupancy import FREE, OCCUPIED, Occupancy, write_occupancy
from scene4d.io.submission import write_submission
from scene4d.io.trajectory import write_trajectory
from scene4d.utils.signals import raise_if_stop_requested
from scene4d.utils.threads import map_in_threads


def escape_file_name(name: str) -> str:
    """Percent-encode a clip's or camera's name as one path component."""
    return quote(name, safe="").replace("..", "%2E%2E")


def write_image(path: Path, pixels: np.ndarray, **options: Any) -> None:
    """Write an image atomically. `options` are those of Pillow's encoder."""
    with atomic_write(path) as temporary_path:
        Image.fromarray(pixels).save(temporary_path, **options)


def read_foreground_depth(clip: PredictedClip, index: int) -> Float32[Tensor, "c h w"]:
    """Read z-depth in metres, with 0 on the sky and on the recording vehicle."""
    window, row = clip.get_window_and_row(index)
    depth = window.read_maps("depth", row).float() * float(clip.timeline.scale[index])
    return depth.where(compute_foreground_mask(window.read_maps("semantics", row)), 0)


def write_trajectories(clip: PredictedClip, directory: Path) -> None:
    """Write `trajectory.txt` of the reference camera, and `cameras/<camera>.txt`, on the dataset's clock."""
    times = clip.start_us / 1e6 + clip.timeline.times.numpy()
    poses = clip.timeline.world_from_camera.numpy()
    write_trajectory(directory / "trajectory.txt", times[:, 0], poses[:, 0])
    for index, name in enumerate(clip.camera_names):
        write_trajectory(directory / "cameras" / f"{escape_file_name(name)}.txt", times[:, index], poses[:, index])


def write_tracks(clip: PredictedClip, path: Path) -> None:
    """Write the tracks of every timestamp in the submission format, in the clip's world frame."""
    tokens = (f"{clip.name}/{frame}" for frame in clip.timeline.frames.tolist())
    write_submission(path, "tracking", zip(tokens, clip.tracks, strict=True), clip.spec)


def write_depth_images(clip: PredictedClip, directory: Path) -> None:
    """Write `<camera>/<frame>.png`."""

    def generate_depth_maps() -> Iterator[tuple[Path, np.ndarray]]:
        for index, frame in enumerate(clip.timeline.frames.tolist()):
            raise_if_stop_requested()
            for name, depth in zip(clip.camera_names, read_foreground_depth(clip, index).numpy(), strict=True):
                yield directory / escape_file_name(name) / f"{frame:06d}.png", depth

    def write_depth_image(item: tuple[Path, np.ndarray]) -> None:
        write_image(item[0], encode_depth(item[1]), compress_level=1)

    list(map_in_threads(write_depth_image, generate_depth_maps()))


def write_occupancy_frames(clip: PredictedClip, directory: Path) -> None:
    """Write `<frame>.npz`, each in the frame of the model's grid."""
    assert clip.spec.grid is not None
    for index, frame in enumerate(clip.timeline.frames.tolist()):
        raise_if_stop_requested()
        labels = clip.read_occupancy(index).numpy()
        state = np.where(labels > 0, np.uint8(OCCUPIED), np.uint8(FREE))
        occupancy = Occupancy(clip.spec.grid, state, labels, clip.spec.occupancy_classes)
        write_occupancy(directory / f"{frame:06d}.npz", occupancy)
