"""Inputs of the whole-command benchmarks, in forms that release 0.1.0 also reads: a `data=folder` drive and weights."""

import io
import os

import numpy as np
import torch
import yaml
from PIL import Image

from benchmarks.foundation4d import SPEC
from scene4d.datamodules.generated.street import Streets
from scene4d.experiments.config.composition import compose_jobs
from scene4d.f4d import checkpoints
from scene4d.f4d.config import TASKS, ModelConfig
from scene4d.f4d.model import Foundation4D
from scene4d.io.trajectory import write_trajectory

_RENDERED_FRAME_COUNT = 4  # the frames of a clip repeat these
_RENDERED_SIZE = (252, 448)
_SENSOR_NOISE_STD = 2.0  # grey levels
_LIDAR_PIXEL_FRACTION = 0.03


def write_drive(root, clip_count, frame_count, image_size):
    """Write the split `val`: clips of a generated street at 10 Hz, with six cameras, poses and sparse depth."""
    street = Streets("val", val_scenes=1, frames=frame_count)
    sample = street.load(0, range(min(_RENDERED_FRAME_COUNT, frame_count)), _RENDERED_SIZE, ("depth",))
    height, width = image_size
    camera = sample.camera.resize(width, height)
    cameras = {
        name: {
            "size": [width, height],
            "intrinsics": camera.intrinsics[index].tolist(),
            "lens": "pinhole",
            "vehicle_from_camera": sample.vehicle_from_camera[index].tolist(),
        }
        for index, name in enumerate(street.camera_names)
    }
    root.mkdir(parents=True)
    (root / "rig.yaml").write_text(
        yaml.safe_dump({"version": 1, "time_unit": "ms", "cameras": cameras}, sort_keys=False)
    )
    times_ms = 100 * np.arange(frame_count)
    poses = np.array([street.get_world(0).compute_street_from_vehicle(time / 1000) for time in times_ms])
    rng = np.random.default_rng(0)
    clip_directories = [root / "val" / f"clip{index}" for index in range(clip_count)]
    for directory in clip_directories:
        write_trajectory(directory / "poses.txt", times_ms, poses)
    for camera_index, name in enumerate(street.camera_names):
        for row, (images, depth) in enumerate(zip(sample.images, sample.depth.numpy(), strict=True)):
            stems = [f"{name}/{time:08d}" for time in times_ms[row::_RENDERED_FRAME_COUNT]]
            sparse_depth = io.BytesIO()
            np.save(sparse_depth, depth[camera_index] * (rng.random(depth.shape[1:]) < _LIDAR_PIXEL_FRACTION))
            for pattern, content in {
                "images/{}.jpg": _encode_jpeg(images[camera_index], image_size, rng),
                "depth/{}.npy": sparse_depth.getvalue(),
            }.items():
                _write_copies([clip / pattern.format(stem) for clip in clip_directories for stem in stems], content)
    return root


def write_random_checkpoint(path, model_name, window_length):
    """Write an untrained model with every head. `model=paper` has the paper's label sizes, and others the street's."""
    config = compose_jobs("train", [f"model={model_name}"])[0].config
    spec = SPEC if model_name == "paper" else Streets.spec
    model = Foundation4D(ModelConfig.from_dict(config["model"]), spec, TASKS)
    weights = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    metadata = checkpoints.make_checkpoint_metadata(model, window_length)
    torch.save({checkpoints.METADATA_KEY: metadata, "state_dict": weights}, path)
    return path


def _encode_jpeg(image, size, rng):
    pixels = np.asarray(Image.fromarray(image.movedim(0, -1).numpy()).resize(size[::-1], Image.Resampling.BILINEAR))
    noisy_pixels = pixels + _SENSOR_NOISE_STD * rng.standard_normal((*size, 1), np.float32)
    content = io.BytesIO()
    Image.fromarray(noisy_pixels.clip(0, 255).astype(np.uint8)).save(content, "JPEG", quality=90)
    return content.getvalue()


def _write_copies(paths, content):
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
    paths[0].write_bytes(content)
    for path in paths[1:]:
        os.link(paths[0], path)
