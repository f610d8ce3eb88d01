"""`map.safetensors`. docs/reference/map-formats.md describes the format; every string key here is part of it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from scene4d.freeocc.mapping.camera_path import CameraPath
from scene4d.freeocc.mapping.gaussians import AnchoredGaussians
from scene4d.freeocc.mapping.keyframes import MapKeyframe
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.semantics.language import Language, PromptConfig
from scene4d.geometry.cameras import Camera
from scene4d.io.array_compression import ArrayLayout, compress_array, decompress_array
from scene4d.io.files import atomic_write
from scene4d.utils.devices import Device
from scene4d.utils.errors import UserError
from scene4d.utils.threads import map_in_threads

FILE_NAME = "map.safetensors"
FORMAT = "scene4d.freeocc.map"
VERSION = 2
_UNCOMPRESSED_VERSION = 1
_MIN_COMPRESSED_BYTES = 2**23
_IMAGE_PREFIXES = ("depth/", "segments/")


def save_map(path: str | Path, scene_map: SceneMap) -> None:
    """Write `scene_map` to the file `path`, atomically. All but small maps are compressed, losslessly."""
    arrays, metadata = serialise_map(scene_map)
    if sum(array.nbytes for array in arrays.values()) >= _MIN_COMPRESSED_BYTES:
        arrays, layouts = _compress_arrays(arrays)
        metadata |= {"version": str(VERSION), "compressed": json.dumps(layouts)}
    write_map_file(Path(path).expanduser(), arrays, metadata)


def _compress_arrays(arrays: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], dict[str, ArrayLayout]]:
    keys = [key for key, array in arrays.items() if array.size and key.startswith(("gaussians/", *_IMAGE_PREFIXES))]
    results = list(map_in_threads(lambda key: compress_array(arrays[key], key.startswith(_IMAGE_PREFIXES)), keys))
    frames, layouts = zip(*results, strict=True)
    return arrays | dict(zip(keys, frames, strict=True)), dict(zip(keys, layouts, strict=True))


def load_map(path: str | Path, device: Device = "auto") -> SceneMap:
    """Read a map file, or the one in a run directory. `device` is where text will be encoded."""
    with open_map_file(path) as (file, metadata):
        arrays = {key: file.get_tensor(key) for key in file.keys() if not key.startswith("snapshot/")}  # noqa: SIM118
        layouts = json.loads(metadata.get("compressed", "{}"))
        decompressed = list(
            map_in_threads(lambda key: decompress_array(arrays[key], ArrayLayout(*layouts[key])), layouts)
        )
        return deserialise_map(arrays | dict(zip(layouts, decompressed, strict=True)), metadata, device)


def read_snapshot_metadata(path: str | Path) -> dict[str, Any] | None:
    """Return the `metadata` that was given to `Mapper.save_snapshot`, or None if the file is a plain map."""
    with open_map_file(path) as (_, metadata):
        return json.loads(metadata["snapshot"])["metadata"] if "snapshot" in metadata else None


def write_map_file(path: Path, arrays: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    """Write a safetensors file atomically."""
    try:
        with atomic_write(path) as temporary_path:
            temporary_path.touch()
            mode = temporary_path.stat().st_mode  # safetensors would make the file readable by its owner only
            save_file(
                {key: np.require(array, requirements="C") for key, array in arrays.items()}, temporary_path, metadata
            )
            temporary_path.chmod(mode)
    except SafetensorError as error:
        raise UserError(f"Cannot write {path}: {error}.") from error


@contextmanager
def open_map_file(path: str | Path) -> Iterator[tuple[Any, dict[str, str]]]:
    """Yield the open safetensors file and its metadata. Lookup and value errors in the block mean a damaged file."""
    path = Path(path).expanduser()
    path = path / FILE_NAME if path.is_dir() else path
    if not path.is_file():
        raise UserError(f"The map {path} does not exist.")
    try:
        with safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise UserError(f"{path} is not a scene4d map.")
            if int(metadata["version"]) > VERSION:
                raise UserError(f"{path} has version {metadata['version']} of the map format. Update scene4d.")
            yield file, metadata
    except (SafetensorError, LookupError, ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged or cut short ({error}).") from error


def serialise_map(scene_map: SceneMap) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return the tensors and the metadata of the map's file."""
    keyframes = scene_map.keyframes
    gaussians = scene_map.gaussians
    arrays = {
        "gaussians/means": gaussians.means.numpy(),
        "gaussians/scales": gaussians.scales.half().numpy(),
        "gaussians/rotations": gaussians.rotations.half().numpy(),
        "gaussians/opacities": gaussians.opacities.half().numpy(),
        "gaussians/colours": gaussians.colours.half().numpy(),
        "gaussians/anchors": gaussians.keyframe_indices.numpy(),
        "gaussians/rows": gaussians.embedding_indices.numpy(),
        "gaussians/weights": gaussians.weights.half().numpy(),
        "gaussians/object_ids": gaussians.object_ids.numpy(),
        "path/anchors": scene_map.camera_path.keyframe_indices,
        "path/points": scene_map.camera_path.points,
        "keyframes/index": np.array([keyframe.index for keyframe in keyframes], np.int64),
        "keyframes/time": np.array([keyframe.time for keyframe in keyframes], np.float64),
        "keyframes/world_from_camera": scene_map.world_from_cameras,
        "keyframes/intrinsics": np.array([keyframe.intrinsics for keyframe in keyframes], np.float32).reshape(-1, 4),
        "keyframes/depth_unit": np.array([keyframe.depth_scale for keyframe in keyframes], np.float64),
        "keyframes/first_row": np.array([keyframe.embedding_offset for keyframe in keyframes], np.int64),
        "keyframes/is_partial": np.array([keyframe.is_partial for keyframe in keyframes], np.uint8),
        "keyframes/rotation_error": np.array([keyframe.rotation_error for keyframe in keyframes], np.float64),
        "embeddings/table": scene_map.embeddings.numpy(),
        "embeddings/confidence": scene_map.confidence.numpy(),
    }
    arrays |= {f"objects/{key}": array for key, array in scene_map.object_arrays.items()}
    for index, keyframe in enumerate(keyframes):
        arrays[f"depth/{index}"] = keyframe.depth_uint16
        arrays[f"jpeg/{index}"] = keyframe.jpeg
        if keyframe.segments is not None:
            arrays[f"segments/{index}"] = keyframe.segments
    settings = {
        "spacing": scene_map.spacing,
        "elongation": scene_map.elongation,
        "metric": scene_map.metric,
        "given_frame": scene_map.given_frame,
        "is_floor_aligned": scene_map.is_floor_aligned,
    }
    metadata = {"format": FORMAT, "version": str(_UNCOMPRESSED_VERSION), "settings": json.dumps(settings)}
    if language := scene_map.language:
        arrays["embeddings/vocabulary"] = language.embeddings.numpy()
        prompting = language.prompt_config.to_metadata() if language.prompt_config else None
        metadata["language"] = json.dumps({"names": language.names, "prompting": prompting})
    return arrays, metadata


def deserialise_map(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str], device: Device) -> SceneMap:
    """Invert `serialise_map`. Raises `LookupError`, `ValueError` or `TypeError` if the content is inconsistent."""
    keyframes = [_deserialise_keyframe(arrays, index) for index in range(len(arrays["keyframes/world_from_camera"]))]
    gaussians = AnchoredGaussians(
        means=torch.from_numpy(arrays["gaussians/means"]),
        scales=torch.from_numpy(arrays["gaussians/scales"]).float(),
        rotations=torch.from_numpy(arrays["gaussians/rotations"]).float(),
        opacities=torch.from_numpy(arrays["gaussians/opacities"]).float(),
        colours=torch.from_numpy(arrays["gaussians/colours"]).float(),
        keyframe_indices=torch.from_numpy(arrays["gaussians/anchors"]),
        embedding_indices=torch.from_numpy(arrays["gaussians/rows"]),
        weights=torch.from_numpy(arrays["gaussians/weights"]).float(),
        object_ids=torch.from_numpy(arrays.get("gaussians/object_ids", np.zeros_like(arrays["gaussians/anchors"]))),
    )
    embeddings = torch.from_numpy(arrays["embeddings/table"])
    _validate_indices("gaussians/anchors", arrays, len(keyframes))
    _validate_indices("gaussians/rows", arrays, max(len(embeddings), 1))
    camera_path = CameraPath.empty()
    if "path/anchors" in arrays:
        _validate_indices("path/anchors", arrays, len(keyframes))
        camera_path = CameraPath(arrays["path/anchors"], arrays["path/points"].reshape(len(arrays["path/anchors"]), 3))
    language = None
    if "language" in metadata:
        stored = json.loads(metadata["language"])
        prompt_config = PromptConfig.from_metadata(stored["prompting"]) if stored["prompting"] else None
        language = Language(stored["names"], torch.from_numpy(arrays["embeddings/vocabulary"]), prompt_config, device)
    settings = json.loads(metadata["settings"])
    return SceneMap(
        spacing=settings["spacing"],
        elongation=settings["elongation"],
        metric=settings["metric"],
        language=language,
        keyframes=keyframes,
        gaussians=gaussians,
        embeddings=embeddings,
        confidence=torch.from_numpy(arrays["embeddings/confidence"]),
        given_frame=settings["given_frame"],
        is_floor_aligned=settings.get("is_floor_aligned", False),
        camera_path=camera_path,
        object_arrays=select_by_prefix(arrays, "objects/"),
    )


def select_by_prefix(arrays: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    """Return the arrays whose key starts with `prefix`, by the rest of their key."""
    return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}


def _deserialise_keyframe(arrays: Mapping[str, np.ndarray], index: int) -> MapKeyframe:
    depth_uint16 = arrays[f"depth/{index}"]
    height, width = depth_uint16.shape
    fx, fy, cx, cy = arrays["keyframes/intrinsics"][index].tolist()
    return MapKeyframe(
        index=int(arrays["keyframes/index"][index]),
        time=float(arrays["keyframes/time"][index]),
        world_from_camera=arrays["keyframes/world_from_camera"][index],
        camera=Camera.pinhole(fx, fy, cx, cy, width, height),
        depth_uint16=depth_uint16,
        depth_scale=float(arrays["keyframes/depth_unit"][index]),
        jpeg=arrays[f"jpeg/{index}"],
        segments=arrays.get(f"segments/{index}"),
        embedding_offset=int(arrays["keyframes/first_row"][index]),
        is_partial="keyframes/is_partial" in arrays and bool(arrays["keyframes/is_partial"][index]),
        rotation_error=float(arrays["keyframes/rotation_error"][index]) if "keyframes/rotation_error" in arrays else 0,
    )


def _validate_indices(key: str, arrays: Mapping[str, np.ndarray], count: int) -> None:
    if ((arrays[key] < 0) | (arrays[key] >= count)).any():
        raise ValueError(f"{key} holds an index outside [0, {count})")
