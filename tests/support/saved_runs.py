"""Writers of the files that DROID-SLAM and MASt3R-SLAM save."""

import cv2
import numpy as np
import torch
from scipy.spatial.transform import Rotation

from scene4d.geometry.se3 import scale_translation, transform_points


def write_droid_run(path, keyframes, timestamps):
    """Write images as DROID-SLAM does: BGR, resized, and cropped to a multiple of 8."""
    size = (168, 126)
    poses = np.stack([np.linalg.inv(scale_translation(frame.world_from_camera, 0.3)) for frame in keyframes])
    arrays = {
        "tstamps": np.float32(timestamps),
        "images": np.stack([cv2.resize(frame.image, size)[:120, :, ::-1].transpose(2, 0, 1) for frame in keyframes]),
        "disps": np.stack([1 / (0.3 * cv2.resize(frame.depth, size)[:120]) for frame in keyframes]),
        "poses": np.float32(np.column_stack([poses[:, :3, 3], Rotation.from_matrix(poses[:, :3, :3]).as_quat()])),
        "intrinsics": np.stack([frame.camera.intrinsics.numpy() * 0.75 / 8 for frame in keyframes]),
    }
    if path.suffix:
        torch.save({key: torch.from_numpy(value) for key, value in arrays.items()}, path)
    else:
        path.mkdir()
        for key, value in arrays.items():
            np.save(path / key, value)
    return path


def write_mast3r_run(directory, keyframes, timestamps):
    poses = [scale_translation(frame.world_from_camera, 1.7) for frame in keyframes]
    image_directory = directory / "keyframes/room"
    image_directory.mkdir(parents=True)
    lines = []
    clouds = []
    for frame, timestamp, pose in zip(keyframes, timestamps, poses, strict=True):
        lines.append(
            " ".join(map(str, [float(timestamp), *pose[:3, 3], *Rotation.from_matrix(pose[:3, :3]).as_quat()]))
        )
        clouds.append(transform_points(pose, frame.camera.compute_rays().numpy() * 1.7 * frame.depth[..., None]))
        cv2.imwrite(str(image_directory / f"{float(timestamp)}.png"), frame.image[4:-4, :, ::-1])
    (directory / "room.txt").write_text("\n".join(lines))
    points = np.reshape(clouds, (-1, 3))
    properties = "".join(f"property float {axis}\n" for axis in "xyz")
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(points)}\n{properties}end_header\n"
    (directory / "room.ply").write_bytes(header.encode() + points.astype("<f4").tobytes())
    return directory / "room.txt"
