"""Semantics that another model saved: label images, or per-pixel features."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import torch.nn.functional as F

from scene4d.freeocc.semantics.interface import Segments, validate_segmentation_settings
from scene4d.freeocc.semantics.language import Language, normalise_text, validate_names
from scene4d.freeocc.semantics.patch_grids import compute_region_means, resample_grid
from scene4d.freeocc.semantics.superpixels import compute_superpixels
from scene4d.io.class_list import read_class_names
from scene4d.io.files import wrap_read_errors
from scene4d.io.indoor import Frame
from scene4d.utils.devices import Device
from scene4d.utils.errors import UserError, make_unknown_choice_error

_UNLABELLED_VALUES = (-1, 255, 65535)  # unless that many classes are named
_MAX_FEATURE_ROWS = 80  # larger feature maps are downsampled before they are averaged over superpixels
_MIN_ORIENTED_ASPECT_RATIO = 1.1  # an image that is closer to a square is neither portrait nor landscape


class LabelImages:
    """Closed-set labels from PNG files, or else the labels that the frames carry.

    Args:
        labels_dir: One image of class indices per frame; see `FrameFiles`.
        names: The class names by index; by default those of `classes.txt` in `labels_dir`.
        rename: Maps a name to the one that the map uses, so that several classes can be merged.
        device: Unused; every source of semantics is built with it.
    """

    protocol_name = "LabelImages"
    novelty = 0.0

    def __init__(
        self,
        labels_dir: str | None = None,
        names: Sequence[str] | None = None,
        rename: Mapping[str, str] | None = None,
        device: Device = "auto",
    ) -> None:
        self.files = FrameFiles(labels_dir, ".png") if labels_dir else None
        if names is None:
            if self.files is None or not (class_list_path := self.files.directory / "classes.txt").is_file():
                raise UserError(
                    "semantics=labels needs semantics.labels_dir=DIR, with the names in DIR/classes.txt or in "
                    f"semantics.names; got semantics.labels_dir={labels_dir}."
                )
            names = read_class_names(class_list_path)
        map_names = {normalise_text(name): name for name in validate_names(names)}
        for old_name, new_name in (rename or {}).items():
            if normalise_text(old_name) not in map_names:
                raise make_unknown_choice_error("class", old_name, names)
            map_names[normalise_text(old_name)] = new_name
        distinct_names = {normalise_text(name): name for name in validate_names(list(map_names.values()))}
        self.language = Language.closed(list(distinct_names.values()))
        self._class_embeddings = self.language.embed([map_names[normalise_text(name)] for name in names])

    def segment(self, frame: Frame) -> Segments | None:
        """Return one segment per class that the frame shows, or None if it has no labels."""
        labels = frame.labels
        source = f"Frame {frame.index}"
        if self.files:
            if (path := self.files.find_file(frame)) is None:
                return None
            source = str(path)
            with wrap_read_errors(path, "an image"), PIL.Image.open(path) as image:
                labels = np.asarray(image)  # of a palette image, these are the indices
        if labels is None:
            return None
        if labels.ndim != 2:
            raise UserError(f"{source} is in colour, but a label image has one class index per pixel.")
        _validate_orientation(source, labels.shape, frame)
        class_indices, ids = np.unique(labels, return_inverse=True)
        class_indices = class_indices.astype(np.int64)
        class_count = len(self._class_embeddings)
        is_named = (class_indices >= 0) & (class_indices < class_count)
        for class_index in class_indices[~is_named]:
            if class_index not in _UNLABELLED_VALUES:
                raise UserError(f"{source} holds the unknown class {class_index}: there are {class_count} names.")
        segment_ids = np.where(is_named, is_named.cumsum() - 1, -1)
        return Segments(segment_ids[ids].reshape(labels.shape), self._class_embeddings[class_indices[is_named]])


class SavedFeatures:
    """Per-pixel features from .npy files, averaged over superpixels. Give either `text_file` or `model`.

    Args:
        features_dir: One [height, width, channels] array of any resolution per frame; see `FrameFiles`.
        text_file: An .npz file with one vector per class name, in the features' space.
        model: The CLIP or SigLIP model in whose text space the features are.
        templates: With `model`, the prompt templates, in which `{}` stands for a class name.
        segments: Superpixels per image.
        device: Where the text encoder runs.
    """

    protocol_name = "SavedFeatures"
    novelty = 0.0

    def __init__(
        self,
        features_dir: str,
        text_file: str | None = None,
        model: str | None = None,
        templates: Sequence[str] = ("a photo of a {}.",),
        segments: int = 200,
        device: Device = "auto",
    ) -> None:
        validate_segmentation_settings(segments)
        self.files = FrameFiles(features_dir, ".npy")
        self.segments = segments
        if text_file and not model:
            self.language = _read_text_embeddings(Path(text_file).expanduser())
        elif model and not text_file:
            self.language = Language.open(model, templates, device)
        else:
            raise UserError(
                "semantics=features needs either semantics.model=NAME or semantics.text_file=FILE, "
                f"got model={model} and text_file={text_file}."
            )

    def segment(self, frame: Frame) -> Segments | None:
        """Return the frame's superpixels with their mean features, or None if it has no file."""
        if (path := self.files.find_file(frame)) is None:
            return None
        with wrap_read_errors(path, "a NumPy array"):
            features = torch.from_numpy(np.load(path).astype(np.float32)).nan_to_num(0, 0, 0)
        channel_count = self.language.embeddings.shape[1]
        if features.shape[2:] != (channel_count,) or not features.numel():
            raise UserError(f"{path} has the shape {list(features.shape)}; expected [height, width, {channel_count}].")
        _validate_orientation(str(path), features.shape, frame)
        height, width = features.shape[:2]
        if height > _MAX_FEATURE_ROWS:
            features = resample_grid(features, (_MAX_FEATURE_ROWS, max(_MAX_FEATURE_ROWS * width // height, 1)))
        superpixel_ids = compute_superpixels(frame.image, self.segments)
        return Segments(superpixel_ids, F.normalize(compute_region_means(features, superpixel_ids), dim=1))


class FrameFiles:
    """Finds a frame's file by its colour image's name, else by the last number in that name, else by its index.

    For example, `12.jpg` has the file `12.png` or `label_0012.png`.
    """

    def __init__(self, directory: str, suffix: str) -> None:
        self.directory = Path(directory).expanduser()
        if not self.directory.is_dir():
            raise UserError(f"The directory {self.directory} does not exist.")
        paths = sorted(path for path in self.directory.glob("[!.]*") if path.suffix.lower() == suffix)
        self._paths_by_stem = {path.stem: path for path in paths}
        self._paths_by_number: dict[Decimal, list[Path]] = {}
        for path in paths:
            if (number := _parse_last_number(path.stem)) is not None:
                self._paths_by_number.setdefault(number, []).append(path)
        if not self._paths_by_number:
            raise UserError(f"{self.directory} holds no numbered {suffix} files.")

    def find_file(self, frame: Frame) -> Path | None:
        """Return None if the frame has no file. Raise `UserError` if several files have its number."""
        if frame.name in self._paths_by_stem:
            return self._paths_by_stem[frame.name]
        number = _parse_last_number(frame.name)
        paths = self._paths_by_number.get(Decimal(frame.index) if number is None else number, [])
        if len(paths) > 1:
            raise UserError(
                f"{paths[0].name} and {paths[1].name} in {self.directory} both have the number of frame "
                f"{frame.name or frame.index}. Keep one file per frame, or name each like its colour image."
            )
        return paths[0] if paths else None


def _parse_last_number(name: str) -> Decimal | None:
    """A `Decimal` keeps all digits of a timestamp in nanoseconds."""
    numbers = re.findall(r"[0-9]+\.[0-9]+|[0-9]+", name)
    return Decimal(numbers[-1]) if numbers else None


def _read_text_embeddings(path: Path) -> Language:
    with wrap_read_errors(path, "an .npz file of one vector per name"), np.load(path) as arrays:
        names = list(arrays)
        vectors = np.stack([arrays[name].ravel() for name in names]).astype(np.float32)
    for name, vector in zip(names, vectors, strict=True):
        if not np.isfinite(vector).all():
            raise UserError(f"The vector of {name!r} in {path} is not finite.")
    return Language(validate_names(names), F.normalize(torch.from_numpy(vectors), dim=1))


def _validate_orientation(source: str, shape: Sequence[int], frame: Frame) -> None:
    """Any resolution is stretched over the image, so a rotated or transposed array would be misregistered."""
    aspect_ratios = sorted([shape[1] / shape[0], frame.image.shape[1] / frame.image.shape[0]])
    if aspect_ratios[0] < 1 / _MIN_ORIENTED_ASPECT_RATIO and aspect_ratios[1] > _MIN_ORIENTED_ASPECT_RATIO:
        raise UserError(
            f"{source} has {shape[1]}x{shape[0]} pixels, but its colour image has {frame.image.shape[1]}x"
            f"{frame.image.shape[0]}: one of them is rotated or transposed."
        )
