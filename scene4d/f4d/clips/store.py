"""Predicted windows on disk: one safetensors file each, of which a reader loads only the timestamps that it needs.

The string keys in this module are those of the file format. They do not follow the names of Python fields.
"""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import safetensors
import safetensors.torch
import torch
from jaxtyping import UInt8
from torch import Tensor

from scene4d.f4d.clips.compression import compute_residuals, decompress_bytes, integrate_residuals
from scene4d.f4d.clips.window import DepthMaps, WindowPoses
from scene4d.geometry.boxes import Boxes
from scene4d.geometry.cameras import Camera
from scene4d.geometry.gaussians import GaussianAttributes
from scene4d.io.files import atomic_write, wrap_read_errors
from scene4d.utils.devices import Device
from scene4d.utils.errors import UserError
from scene4d.utils.threads import map_in_threads

_METADATA_KEY = "scene4d"
_BOX_KEYS = ("centre", "size", "yaw", "velocity", "label", "attribute", "track", "score")
_FIXED_POINT_SCALE = 1024


@dataclass(frozen=True)
class MapEncoding:
    """How the [c, h, w] or [c, h, w, channels] maps of one timestamp are filtered before compression.

    Attributes:
        dtype: Of the decoded maps.
        channel_count: None for maps without a channel dimension.
        dimensions: Those that are differenced, of the planar layout [channels, c, h, w].
        is_fixed_point: Whether values are rounded to multiples of 1/1024. Near 0, float16 holds bits of mere noise.
    """

    dtype: torch.dtype
    channel_count: int | None = None
    dimensions: tuple[int, ...] = (-2, -1)
    is_fixed_point: bool = False

    def encode(self, maps: Tensor) -> UInt8[Tensor, " bytes"]:
        """Return the residuals of `maps`, on their device."""
        if self.is_fixed_point:
            maps = (maps.float().nan_to_num() * _FIXED_POINT_SCALE).round().short()
        elif self.dtype.is_floating_point:
            maps = maps.clamp(max=torch.finfo(self.dtype).max).to(self.dtype)
        planes = maps.movedim(-1, 0) if self.channel_count else maps
        return compute_residuals(planes.contiguous(), self.dimensions)

    def decode(self, residuals: UInt8[Tensor, " bytes"], shape: tuple[int, ...]) -> Tensor:
        """Invert `encode`. `shape` excludes the channels."""
        stored_dtype = torch.int16 if self.is_fixed_point else self.dtype
        planes = integrate_residuals(residuals, self.dimensions, (self.channel_count or 1, *shape), stored_dtype)
        if self.is_fixed_point:
            planes = planes.to(self.dtype) / _FIXED_POINT_SCALE
        return planes.movedim(0, -1).contiguous() if self.channel_count else planes[0]


MAP_ENCODINGS = {
    "depth": MapEncoding(torch.float16),
    "confidence": MapEncoding(torch.float16),
    "semantics": MapEncoding(torch.uint8, dimensions=(-2,)),
    "colours": MapEncoding(torch.uint8, 3, (0, -2, -1)),
}
GAUSSIAN_ENCODINGS = {
    "scales": MapEncoding(torch.float16, 3),
    "rotations": MapEncoding(torch.float16, 4, is_fixed_point=True),
    "opacities": MapEncoding(torch.float16),
    "colours": MapEncoding(torch.float16, 3, (0, -2, -1), is_fixed_point=True),
    "normals": MapEncoding(torch.float16, 3, is_fixed_point=True),
}


class TensorFile:
    """A safetensors file with JSON `metadata`, whose tensors are read on demand."""

    VERSION: ClassVar[int] = 1

    def __init__(self, path: Path) -> None:
        self.path = path
        with wrap_read_errors(path, "from `scene4d predict`"), safetensors.safe_open(path, "pt") as file:
            self.names = set(file.keys())
            self.metadata = json.loads((file.metadata() or {})[_METADATA_KEY])
            if (version := self.metadata["version"]) > self.VERSION:
                raise UserError(f"{path} has format {version}; upgrade scene4d, which reads up to {self.VERSION}.")

    @classmethod
    def write(cls, path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
        """Write the file atomically. The tensors may be on any device, and may share memory."""
        cpu_tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
        header = {_METADATA_KEY: json.dumps({"version": cls.VERSION, **metadata})}
        with atomic_write(path) as temporary_path:
            safetensors.torch.save_file(cpu_tensors, temporary_path, header)

    def read(self, name: str, index: int | slice | None = None) -> Tensor:
        """Read the tensor `name`, or only `index` of its first dimension."""
        return self._read_tensors([name], index)[0]

    def read_boxes(self, prefix: str, index: int | None = None) -> Boxes:
        """Invert `serialise_boxes`."""
        names = [f"{prefix}.{key}" for key in _BOX_KEYS]
        centre, size, yaw, velocity, label, attribute, track, score = self._read_tensors(names, index)
        return Boxes(
            centre=centre,
            size=size,
            yaw=yaw,
            velocity=velocity,
            label=label,
            attribute=attribute,
            track=track,
            score=score,
        )

    def _read_tensors(self, names: list[str], index: int | slice | None) -> list[Tensor]:
        with wrap_read_errors(self.path, "from `scene4d predict`"), safetensors.safe_open(self.path, "pt") as file:
            return [(file.get_tensor(name) if index is None else file.get_slice(name)[index]).clone() for name in names]


class StoredWindow(TensorFile):
    """The model's outputs for one window. A `row` is the index of a timestamp within the window.

    Format 2 holds each row's maps compressed. Format 1 holds them as plain tensors, and occupancy in zlib streams.
    """

    VERSION = 2

    @cached_property
    def camera(self) -> Camera:
        """The cameras [c] of the dense outputs."""
        stored = self.metadata["camera"]
        return Camera(
            self.read("intrinsics"), self.read("distortion"), stored["width"], stored["height"], stored["lens"]
        )

    @property
    def first_new_row(self) -> int:
        """The first row that the previous window does not hold."""
        return self.metadata["first_new"]

    @property
    def checksum(self) -> int | None:
        """Identifies the window's content. The windows of release 0.1.0 have none."""
        return self.metadata.get("checksum")

    def read_new_rows(self, name: str) -> Tensor:
        """Read the per-timestamp tensor `name` from `first_new_row` on."""
        return self.read(name)[self.first_new_row :]

    def read_poses(self) -> WindowPoses:
        """Read the poses of all rows."""
        return WindowPoses(self.metadata["start"], self.read("times"), self.read("world_from_camera"))

    def read_maps(self, name: str, row: int, device: Device = "cpu") -> Tensor:
        """Read one row of `depth`, `confidence` or `semantics` [c, h, w], or one new row of `colours` [c, h, w, 3]."""
        if self.metadata["version"] == 1:
            return self.read(name, row).to(device)
        return self._decode_maps(MAP_ENCODINGS[name], self._read_residuals(f"{name}.{row}"), device)

    def read_depth_maps(self, rows: slice) -> DepthMaps:
        """Read the depth of `rows`, at the window's own scale."""
        row_indices = range(len(self.read("frames")))[rows]

        def read_rows(name: str) -> Tensor:
            return torch.stack([self.read_maps(name, row) for row in row_indices])

        return DepthMaps(
            camera=self.camera,
            depth=read_rows("depth").float(),
            confidence=read_rows("confidence").float(),
            semantics=read_rows("semantics"),
        )

    def read_occupancy(self, row: int) -> UInt8[Tensor, " voxels"]:
        """Read the labels of one of the new rows, in C order."""
        name = f"occupancy.{row}"
        if self.metadata["version"] > 1:
            return self._read_residuals(name)
        with wrap_read_errors(self.path, "from `scene4d predict`"):
            return torch.from_numpy(np.frombuffer(zlib.decompress(self.read(name).numpy().data), np.uint8).copy())

    def has_gaussians(self, row: int) -> bool:
        """Return whether the Gaussians of `row` were kept."""
        return f"gaussians.{row}.scales" in self.names

    def read_gaussians(self, row: int, device: Device = "cpu") -> GaussianAttributes:
        """Read float16 Gaussians [c, h, w], each in its camera's frame. They are decoded on `device`."""
        names = [f"gaussians.{row}.{field}" for field in GAUSSIAN_ENCODINGS]
        if self.metadata["version"] == 1:
            fields = [self.read(name).to(device) for name in names]
        else:
            pairs = zip(GAUSSIAN_ENCODINGS.values(), map_in_threads(self._read_residuals, names), strict=True)
            fields = [self._decode_maps(encoding, residuals, device) for encoding, residuals in pairs]
        return GaussianAttributes(**dict(zip(GAUSSIAN_ENCODINGS, fields, strict=True)))

    def _read_residuals(self, name: str) -> UInt8[Tensor, " bytes"]:
        with wrap_read_errors(self.path, "from `scene4d predict`"):
            return decompress_bytes(self.read(name))

    def _decode_maps(self, encoding: MapEncoding, residuals: UInt8[Tensor, " bytes"], device: Device) -> Tensor:
        shape = (len(self.camera.intrinsics), self.camera.height, self.camera.width)
        with wrap_read_errors(self.path, "from `scene4d predict`"):
            return encoding.decode(residuals.to(device), shape)


def get_window_path(directory: Path, index: int) -> Path:
    """Return the file of the window `index` in a clip's directory of windows."""
    return directory / f"{index:06d}.safetensors"


def serialise_boxes(prefix: str, boxes: Boxes) -> dict[str, Tensor]:
    """Return the fields of `boxes` by their stored names."""
    return {
        f"{prefix}.centre": boxes.centre,
        f"{prefix}.size": boxes.size,
        f"{prefix}.yaw": boxes.yaw,
        f"{prefix}.velocity": boxes.velocity,
        f"{prefix}.label": boxes.label,
        f"{prefix}.attribute": boxes.attribute,
        f"{prefix}.track": boxes.track,
        f"{prefix}.score": boxes.score,
    }


def compute_tensor_checksum(tensors: Mapping[str, Tensor]) -> int:
    """Return the CRC-32 of the names and all bytes of `tensors`, whatever their order, device and memory layout."""
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(name.encode(), checksum)
        tensor_bytes = tensors[name].detach().cpu().flatten().contiguous().view(torch.uint8)
        checksum = zlib.crc32(tensor_bytes.numpy().data, checksum)
    return checksum
