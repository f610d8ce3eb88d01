"""Scoring a directory of another system's predictions: Occ3D occupancy, or KITTI depth."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float32, UInt8
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from scene4d.datamodules.driving.kitti.source import Kitti
from scene4d.datamodules.driving.nuscenes.occupancy import Occ3D
from scene4d.datamodules.driving.nuscenes.source import NuScenes
from scene4d.datamodules.driving.source import DrivingSource
from scene4d.f4d.dense_benchmarks import DenseBenchmarks
from scene4d.io.depth_png import decode_depth
from scene4d.io.driving import FREE_LABEL
from scene4d.io.files import wrap_read_errors
from scene4d.metrics.eigen_depth import MIN_DEPTH_M
from scene4d.metrics.occupancy import OccupancyMetric
from scene4d.tracking.annotations import FrameKey, map_tokens_to_keyframes
from scene4d.utils.errors import UserError

_OCCUPANCY_ARRAY_NAMES = ("pred", "arr_0", "semantics")  # in SparseOcc's files, the challenge's, and the labels'
_DEPTH_FILE_PATTERN = re.compile(r"(\d{4}_\d\d_\d\d_drive_\d{4}).*(\d{10})\.(?:png|npy)$", re.IGNORECASE)


def score_directory(directory: Path, source: DrivingSource, subset: bool) -> tuple[dict[str, float], dict[str, Any]]:
    """Return the metrics and protocol of one file per keyframe. With `subset`, keyframes may lack their file."""
    reader = source.unwrap()
    benchmarks = DenseBenchmarks(source)
    occupancy_metric = OccupancyMetric(Occ3D.classes, Occ3D.grid)
    if isinstance(reader, Kitti):
        keys_by_name = {
            f"{clip.name}/{reader.drives[clip_index].frame_numbers[frame]:010d}": (clip_index, frame)
            for clip_index, clip in enumerate(source.clips)
            for frame in np.flatnonzero(clip.is_keyframe).tolist()
        }
        paths = _match_files(directory, _find_depth_files(directory), keys_by_name, ".png or .npy", subset)
        for (clip_index, frame), path in tqdm(paths.items(), unit="image", disable=None):
            benchmarks.add_depth(clip_index, frame, partial(_read_depth, path, len(source.camera_names)))
    elif isinstance(reader, NuScenes) and isinstance(reader.benchmark, Occ3D):
        keys_by_name = map_tokens_to_keyframes(source)
        paths_by_token = {path.stem: path for path in directory.glob("*.npz")}
        paths = _match_files(directory, paths_by_token, keys_by_name, ".npz", subset)
        for (clip_index, frame), path in tqdm(paths.items(), unit="sample", disable=None):
            labels = _read_occupancy(path)
            occupancy_metric.update(labels, reader.occupancy(clip_index, frame))
            benchmarks.add_occupancy(clip_index, frame, labels.clone)
    else:
        raise UserError(
            f"results={directory} is a directory, which holds depth maps for data=kitti, or occupancy for "
            "data=nuscenes data.occupancy=occ3d. For boxes, name the file."
        )
    metrics, protocol = benchmarks.compute()
    if len(paths) < len(keys_by_name):
        protocol["subset"] = f"{len(paths)} of {len(keys_by_name)} keyframes"
    return metrics | occupancy_metric.compute(), protocol


def _find_depth_files(directory: Path) -> dict[str, Path]:
    """Return by `DRIVE/FRAME` the files whose path names a drive and ends in a ten-digit frame number."""
    paths: dict[str, Path] = {}
    for path in sorted(directory.rglob("[!.]*")):
        if match := _DEPTH_FILE_PATTERN.search(f"{directory.name}/{path.relative_to(directory)}"):
            other_path = paths.setdefault("/".join(match.groups()), path)
            if other_path != path:
                raise UserError(f"{other_path} and {path} are predictions for the same frame. Keep one camera's.")
    return paths


def _match_files(
    directory: Path, paths_by_name: dict[str, Path], keys_by_name: dict[str, FrameKey], suffixes: str, subset: bool
) -> dict[FrameKey, Path]:
    missing_names = keys_by_name.keys() - paths_by_name.keys()
    if missing_names and (not subset or len(missing_names) == len(keys_by_name)):
        advice = "Check data.split." if len(missing_names) == len(keys_by_name) else "subset=true scores the others."
        raise UserError(
            f"results={directory} lacks {len(missing_names)} of the split's {len(keys_by_name)} keyframes, such as "
            f"{min(missing_names)}{suffixes}. {advice}"
        )
    return {key: paths_by_name[name] for name, key in keys_by_name.items() if name in paths_by_name}


def _read_depth(path: Path, camera_count: int) -> Float32[Tensor, "c h w"]:
    """Read one map, as the depth of every camera. Only one of them is scored."""
    with wrap_read_errors(path, "a depth map"):
        if path.suffix.lower() == ".npy":
            depth = np.load(path).squeeze().astype(np.float32)
        else:
            with Image.open(path) as image:
                if image.mode not in ("I;16", "I"):
                    raise UserError(f"{path} must be a 16-bit PNG of metres times 256, got the mode {image.mode}.")
                depth = decode_depth(np.array(image, np.uint16))
    if depth.ndim != 2 or not depth.size:
        raise UserError(f"{path} must hold one [height, width] depth map, got the shape {list(depth.shape)}.")
    if invalid_count := np.count_nonzero(~(depth >= 0)):
        raise UserError(f"{path} has {invalid_count} pixels whose depth is negative or NaN.")
    return torch.from_numpy(depth).clamp(min=MIN_DEPTH_M).expand(camera_count, -1, -1)


def _read_occupancy(path: Path) -> UInt8[Tensor, "x y z"]:
    """Read Occ3D's class indices, in which the index after the last class is free space."""
    free_index = len(Occ3D.classes)
    with wrap_read_errors(path, "a file of occupancy predictions"), np.load(path) as file:
        name = next((name for name in _OCCUPANCY_ARRAY_NAMES if name in file), None)
        if name is None:
            raise UserError(f"{path} must hold an array named {', '.join(_OCCUPANCY_ARRAY_NAMES)}, got {file.files}.")
        indices = file[name].squeeze()
    if indices.shape not in (Occ3D.grid.shape, (Occ3D.grid.voxel_count,)):
        raise UserError(f"{path} must have the shape {list(Occ3D.grid.shape)}, got {list(indices.shape)}.")
    if not (is_valid := np.isin(indices, np.arange(free_index + 1))).all():
        raise UserError(f"{path} must hold class indices, with {free_index} for free, got {indices[~is_valid][0]}.")
    labels = np.where(indices == free_index, FREE_LABEL, indices + 1).astype(np.uint8)
    return torch.from_numpy(labels.reshape(Occ3D.grid.shape))
