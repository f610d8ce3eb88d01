"""The directory that `scene4d label` writes and training reads. docs/reference/label-formats.md describes it."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from jaxtyping import Float, Float32, UInt8
from PIL import Image
from pydantic import ConfigDict

from scene4d.geometry.grids import VoxelGrid
from scene4d.io.depth_png import decode_depth, encode_depth
from scene4d.io.driving import FREE_LABEL, IGNORE_LABEL, serialise_grid
from scene4d.io.files import atomic_write, read_json, wrap_read_errors, write_text
from scene4d.io.provenance import Provenance
from scene4d.utils.errors import UserError
from scene4d.utils.validation import Schema, validate_data

VERSION = 1
MANIFEST_FILE = "labels.json"
CLIPS_DIRECTORY = "clips"
_SUMMARY_FILE = "clip.json"
_PROVENANCE_FILE = "inputs.json"  # not provenance.json, which marks a directory that fingerprints skip
_FREE_STATE = 1
_OCCUPIED_STATE = 2

LabelFileKind = Literal["depth", "semantics", "occupancy"]


class _StoredGrid(Schema):
    origin: tuple[float, float, float]
    voxel_size: float
    shape: tuple[int, int, int]


class _LabelOrigins(Schema):
    model_config = ConfigDict(extra="allow")

    depth: str = "accumulated LiDAR"
    semantics: str = "none"
    occupancy: str = "accumulated LiDAR"


class _Manifest(Schema):
    """`labels.json`. The field names are the stored keys."""

    version: int
    cameras: tuple[str, ...]
    occupancy_classes: tuple[str, ...]
    grid: _StoredGrid | None
    has_semantics: bool
    origin: _LabelOrigins


class ClipSummary(Schema):
    """`clip.json`. The field names are the stored keys.

    Attributes:
        times_us: The reference camera's exposure time of each labelled frame.
        scan_times_us: The times at which `lifts` were estimated.
        lifts: Elevation offsets of the poses along the global z axis, in metres.
        cameras: The clip's cameras; None stands for those of `labels.json`, as in `has_semantics` and `origin`.
        has_semantics: Whether the clip has semantic labels.
        origin: How each kind of label was made.
    """

    times_us: list[int]
    scan_times_us: list[int]
    lifts: list[float]
    cameras: tuple[str, ...] | None = None
    has_semantics: bool | None = None
    origin: _LabelOrigins | None = None


@dataclass(frozen=True)
class LabelDirectory:
    """Label files by clip name and reference exposure time. Each image file stacks the cameras from top to bottom.

    The splits in one directory may differ in `cameras`, `has_semantics` and `origin`; see `select_clip`.
    """

    path: Path
    cameras: tuple[str, ...]
    occupancy_classes: tuple[str, ...]
    grid: VoxelGrid | None
    has_semantics: bool
    origin: dict[str, Any]  # how each kind of label was made, and the labelling settings

    def create(self) -> None:
        """Write the manifest, or check that the existing one has the same classes, grid and settings."""
        if (self.path / MANIFEST_FILE).exists():
            stored = self.open(self.path)._describe_shared_settings()
            stored.check_unchanged(
                self._describe_shared_settings(), f"The labels in {self.path} were", "Choose another out=."
            )
            return
        content = {
            "version": VERSION,
            "cameras": self.cameras,
            "occupancy_classes": self.occupancy_classes,
            "grid": serialise_grid(self.grid),
            "has_semantics": self.has_semantics,
            "origin": self.origin,
        }
        write_text(self.path / MANIFEST_FILE, json.dumps(content, indent=2) + "\n")

    @classmethod
    def open(cls, path: Path) -> Self:
        """Read the manifest in `path`."""
        manifest_path = path / MANIFEST_FILE
        if not manifest_path.is_file():
            raise UserError(f"{path} has no {MANIFEST_FILE}: it is not the output of `scene4d label`.")
        content = read_json(manifest_path)
        if isinstance(content, dict) and isinstance(content.get("version"), int) and content["version"] > VERSION:
            raise UserError(f"{path} holds labels of version {content['version']}. Update scene4d to read them.")
        manifest = validate_data(_Manifest, content, manifest_path)
        grid = None
        if manifest.grid is not None:
            grid = VoxelGrid(manifest.grid.origin, manifest.grid.voxel_size, manifest.grid.shape)
        origin = manifest.origin.model_dump()
        return cls(path, manifest.cameras, manifest.occupancy_classes, grid, manifest.has_semantics, origin)

    def select_clip(self, clip_name: str) -> Self:
        """Return the directory with the cameras and label origins of a finished clip."""
        summary = self.read_clip_summary(clip_name)
        if summary.cameras is None or summary.has_semantics is None or summary.origin is None:
            return self
        origin = summary.origin.model_dump()
        return replace(self, cameras=summary.cameras, has_semantics=summary.has_semantics, origin=origin)

    def get_clip_directory(self, clip_name: str) -> Path:
        """Return the directory of a clip's files, which need not exist."""
        return self.path / CLIPS_DIRECTORY / clip_name

    def has_label(self, clip_name: str, time_us: int, kind: LabelFileKind) -> bool:
        """Return whether a frame's file of this kind exists. Writes are atomic, so it is then complete."""
        return self._get_label_path(clip_name, time_us, kind).is_file()

    def is_clip_finished(self, clip_name: str) -> bool:
        """Return whether all of a clip's labels have been written."""
        return (self.get_clip_directory(clip_name) / _SUMMARY_FILE).is_file()

    def write_clip_summary(
        self, clip_name: str, times_us: list[int], scan_times_us: list[int], elevation_offsets: list[float]
    ) -> None:
        """Mark a clip as finished. See `ClipSummary` for the arguments."""
        content = {
            "times_us": times_us,
            "scan_times_us": scan_times_us,
            "lifts": elevation_offsets,
            "cameras": self.cameras,
            "has_semantics": self.has_semantics,
            "origin": self.origin,
        }
        write_text(self.get_clip_directory(clip_name) / _SUMMARY_FILE, json.dumps(content) + "\n")

    def read_clip_summary(self, clip_name: str) -> ClipSummary:
        """Read the summary of a finished clip."""
        path = self.get_clip_directory(clip_name) / _SUMMARY_FILE
        return validate_data(ClipSummary, read_json(path), path)

    def write_clip_provenance(self, clip_name: str, provenance: Provenance) -> None:
        """Record what a clip's labels are made from, before the first is written."""
        write_text(self.get_clip_directory(clip_name) / _PROVENANCE_FILE, json.dumps(provenance.to_dict()) + "\n")

    def read_clip_provenance(self, clip_name: str) -> Provenance | None:
        """Return None for a clip that has not been started, or that release 0.1.0 labelled."""
        path = self.get_clip_directory(clip_name) / _PROVENANCE_FILE
        return Provenance.from_dict(read_json(path), path) if path.is_file() else None

    def list_label_files(self, clip_name: str) -> list[Path]:
        """Return the paths of a clip's depth, semantics and occupancy files."""
        patterns = ("*.depth.png", "*.semantics.png", "*.occupancy.npz")
        return [path for pattern in patterns for path in self.get_clip_directory(clip_name).rglob(pattern)]

    def write_depth(self, clip_name: str, time_us: int, depth: Float[np.ndarray, "c h w"]) -> None:
        """Write z-depth in metres; 0 is missing."""
        self._write_image(self._get_label_path(clip_name, time_us, "depth"), encode_depth(depth))

    def read_depth(self, clip_name: str, time_us: int) -> Float32[np.ndarray, "c h w"]:
        """Read z-depth in metres; 0 is missing."""
        return decode_depth(self._read_image(self._get_label_path(clip_name, time_us, "depth")))

    def write_semantics(self, clip_name: str, time_us: int, semantics: UInt8[np.ndarray, "c h w"]) -> None:
        """Write indices into `IMAGE_CLASSES`, or `IGNORE_LABEL`."""
        self._write_image(self._get_label_path(clip_name, time_us, "semantics"), semantics)

    def read_semantics(self, clip_name: str, time_us: int) -> UInt8[np.ndarray, "c h w"]:
        """Read indices into `IMAGE_CLASSES`, or `IGNORE_LABEL`."""
        return self._read_image(self._get_label_path(clip_name, time_us, "semantics"))

    def write_occupancy(
        self,
        clip_name: str,
        time_us: int,
        labels: UInt8[np.ndarray, "x y z"],
        velocity: Float[np.ndarray, "occupied 3"],
    ) -> None:
        """Write one frame's occupancy.

        Args:
            clip_name: The clip's name.
            time_us: The reference camera's exposure time.
            labels: `FREE_LABEL`, class + 1 or `IGNORE_LABEL`.
            velocity: Metres per second in the grid's axes, one row per occupied voxel in C order.
        """
        assert self.grid is not None
        is_occupied = (labels != FREE_LABEL) & (labels != IGNORE_LABEL)
        with atomic_write(self._get_label_path(clip_name, time_us, "occupancy")) as temporary_path:
            np.savez_compressed(
                temporary_path,
                version=VERSION,
                state=np.uint8(_FREE_STATE) * (labels == FREE_LABEL) + np.uint8(_OCCUPIED_STATE) * is_occupied,
                label=np.where(is_occupied, labels - np.uint8(1), np.uint8(IGNORE_LABEL)),
                names=np.array(self.occupancy_classes),
                origin=np.array(self.grid.origin),
                voxel_size=self.grid.voxel_size,
                velocity=velocity.astype(np.float16),
            )

    def read_occupancy(self, clip_name: str, time_us: int) -> UInt8[np.ndarray, "x y z"]:
        """Read `FREE_LABEL`, class + 1 or `IGNORE_LABEL` per voxel."""
        path = self._get_label_path(clip_name, time_us, "occupancy")
        with wrap_read_errors(path, "an occupancy label"), np.load(path) as stored:
            state = stored["state"]
            class_indices = stored["label"]
            # A map's occupancy.npz has the same arrays except `velocity`, but stores class + 1 in `label`.
            if "velocity" not in stored:
                raise UserError(f"{path} is the occupancy.npz of a map, not an occupancy label of `scene4d label`.")
        if self.grid is not None and state.shape != self.grid.shape:
            raise UserError(f"{path} has the shape {state.shape}, but {MANIFEST_FILE} has {self.grid.shape}.")
        unoccupied_labels = np.where(state == _FREE_STATE, np.uint8(FREE_LABEL), np.uint8(IGNORE_LABEL))
        return np.where(state == _OCCUPIED_STATE, class_indices + np.uint8(1), unoccupied_labels)

    def _describe_shared_settings(self) -> Provenance:
        """Return what all splits in the directory must have in common."""
        return Provenance.create(
            {
                "dataset": self.origin.get("dataset"),
                "occupancy_classes": self.occupancy_classes,
                **self.origin.get("settings", {}),
                "grid": serialise_grid(self.grid),
            }
        )

    def _get_label_path(self, clip_name: str, time_us: int, kind: LabelFileKind) -> Path:
        suffix = "npz" if kind == "occupancy" else "png"
        return self.get_clip_directory(clip_name) / f"{time_us}.{kind}.{suffix}"

    def _write_image(self, path: Path, camera_images: np.ndarray) -> None:
        with atomic_write(path) as temporary_path:
            Image.fromarray(np.concatenate(camera_images)).save(temporary_path, compress_level=2)

    def _read_image(self, path: Path) -> np.ndarray:
        with wrap_read_errors(path, "a label image"), Image.open(path) as image:
            return np.array(image).reshape(len(self.cameras), -1, image.width)
