"""A COLMAP text model with its images, within the limits of Inria's 3D Gaussian Splatting trainer.

That trainer accepts only PINHOLE cameras in a text model, ignores the principal point, and in some versions drops the
directory of an image's name. So the images are undistorted, centred, and all in one directory.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from scene4d.f4d.clips.clip import PredictedClip
from scene4d.f4d.clips.export.files import escape_file_name, write_image
from scene4d.f4d.clips.export.undistortion import Undistorter
from scene4d.f4d.clips.fusion import PointCloud
from scene4d.geometry.cameras import Camera
from scene4d.geometry.se3_torch import invert_pose, rotation_to_quaternion
from scene4d.io.driving import DrivingSample
from scene4d.io.files import atomic_write, write_text


def write_colmap(clip: PredictedClip, directory: Path, samples: Iterable[DrivingSample], points: PointCloud) -> None:
    """Write `images/` and `sparse/0/`. `samples` holds one timestamp each, in the order of the clip.

    The points have no 2D observations, because they come from depth and not from matches.
    """
    undistorters: list[Undistorter] = []
    image_records: list[str] = []
    for index, sample in enumerate(samples):
        if not undistorters:
            undistorters = [Undistorter(sample.camera[camera_index]) for camera_index in range(len(clip.camera_names))]
        camera_from_world = invert_pose(clip.timeline.world_from_camera[index])
        poses = torch.cat([rotation_to_quaternion(camera_from_world[:, :3, :3]), camera_from_world[:, :3, 3]], 1)
        for camera_index, camera_name in enumerate(clip.camera_names):
            name = f"{escape_file_name(camera_name)}_{int(clip.timeline.frames[index]):06d}.jpg"
            image = undistorters[camera_index].undistort(sample.images[0, camera_index].movedim(0, -1).numpy())
            write_image(directory / "images" / name, image, quality=95)
            record = _format_line(len(image_records) + 1, *poses[camera_index].tolist(), camera_index + 1, name)
            image_records.append(f"{record}\n")  # the empty line lists the image's 2D points

    model_directory = directory / "sparse" / "0"
    write_text(model_directory / "images.txt", "".join(image_records))
    camera_records = (_format_camera(index + 1, item.pinhole) for index, item in enumerate(undistorters))
    write_text(model_directory / "cameras.txt", "".join(camera_records))
    point_ids = np.arange(1, len(points.positions) + 1)
    with atomic_write(model_directory / "points3D.txt") as temporary_path:
        rows = np.column_stack([point_ids, points.positions.numpy(), points.colours.numpy()])
        np.savetxt(temporary_path, rows, "%d %.4f %.4f %.4f %d %d %d 0")


def _format_line(*values: object) -> str:
    return " ".join(map(str, values)) + "\n"


def _format_camera(camera_id: int, pinhole: Camera) -> str:
    fx, fy, cx, cy = pinhole.intrinsics.tolist()
    # COLMAP's pixel coordinates start at the corner of the first pixel, and ours at its centre.
    return _format_line(camera_id, "PINHOLE", pinhole.width, pinhole.height, fx, fy, cx + 0.5, cy + 0.5)
