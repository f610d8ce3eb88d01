"""Renders of a Gaussian scene as PNG files or an MP4."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from jaxtyping import UInt8

from scene4d.f4d.clips.clip import PredictedClip
from scene4d.f4d.clips.export.files import escape_file_name, write_image
from scene4d.f4d.clips.gaussian_scene import GaussianScene
from scene4d.io.files import atomic_write
from scene4d.utils.errors import UserError, make_unknown_choice_error
from scene4d.utils.signals import raise_if_stop_requested

_MAX_COLUMNS = 3
_MAX_FPS = 120


@dataclass(frozen=True)
class RenderOptions:
    """The views to render. `render` in `configs/predict.yaml` describes each field."""

    cameras: Sequence[str] | None = None
    times: Sequence[float] | None = None
    fps: float | None = None
    shift: Sequence[float] = (0, 0, 0)
    zoom: float = 1.0

    def get_camera_indices(self, camera_names: Sequence[str]) -> list[int]:
        """Return the indices of `cameras` in the rig's `camera_names`."""
        requested_names = self.cameras or camera_names
        if unknown_names := set(requested_names) - set(camera_names):
            raise make_unknown_choice_error("camera", min(unknown_names), camera_names)
        return [camera_names.index(name) for name in requested_names]

    def get_times(self, clip: PredictedClip) -> Sequence[float]:
        """Return the times to render, in seconds from the clip's first exposure."""
        if self.times:
            return self.times
        clip_times = clip.timeline.times[:, 0].tolist()
        return np.arange(0, clip_times[-1] + 1e-6, 1 / self.fps).tolist() if self.fps else clip_times


def write_rendered_images(scene: GaussianScene, options: RenderOptions, directory: Path) -> None:
    """Write `<camera>/<index of the time>.png`."""
    camera_names = scene.clip.camera_names
    rendered_names = [camera_names[index] for index in options.get_camera_indices(camera_names)]
    for time_index, images in enumerate(_render_views(scene, options)):
        for name, image in zip(rendered_names, images, strict=True):
            write_image(directory / escape_file_name(name) / f"{time_index:06d}.png", image, compress_level=1)


def write_rendered_video(scene: GaussianScene, options: RenderOptions, path: Path) -> None:
    """Write the cameras side by side, in real time unless `options.fps` is set."""
    intervals = np.abs(np.diff(options.get_times(scene.clip)))
    real_time_fps = round(1 / np.median(intervals).clip(1 / _MAX_FPS, 1), 2) if len(intervals) else 1
    with atomic_write(path) as temporary_path:
        writer = cv2.VideoWriter()
        try:
            for images in _render_views(scene, options):
                frame = _tile_video_frame(images)
                height, width = frame.shape[:2]
                if not writer.isOpened():
                    codec = cv2.VideoWriter.fourcc(*"mp4v")
                    if not writer.open(str(temporary_path), codec, options.fps or real_time_fps, (width, height)):
                        raise UserError(
                            f"Cannot write a video of {width} x {height} pixels. Lower render.zoom={options.zoom}."
                        )
                writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
        finally:
            writer.release()


def _render_views(scene: GaussianScene, options: RenderOptions) -> Iterator[UInt8[np.ndarray, "v height width 3"]]:
    camera_indices = options.get_camera_indices(scene.clip.camera_names)
    for time in options.get_times(scene.clip):
        raise_if_stop_requested()
        colours = scene.render_rig(time, camera_indices, options.shift, options.zoom)
        yield (255 * colours).round().byte().cpu().numpy()


def _tile_video_frame(images: UInt8[np.ndarray, "v height width 3"]) -> np.ndarray:
    """Arrange the images in rows, each padded to an even size as the codec requires."""
    count, height, width, _ = images.shape
    column_count = min(count, _MAX_COLUMNS)
    padded = np.pad(images, ((0, -count % column_count), (0, height % 2), (0, width % 2), (0, 0)))
    return np.vstack([np.hstack(row) for row in padded.reshape(-1, column_count, *padded.shape[1:])])
