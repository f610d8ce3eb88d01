"""Image semantics: the dataset's own, the user's masks, or those of an open-vocabulary segmenter."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np
import torch
from jaxtyping import Bool, Int, UInt8
from scipy import ndimage

from scene4d.datamodules.driving.pixels import read_mask, resize_labels
from scene4d.io.driving import EGO_CLASS, IGNORE_LABEL, IMAGE_CLASSES, SKY_CLASS, DrivingSample
from scene4d.utils.errors import UserError, make_unknown_choice_error

_VEHICLE_CLASSES = [IMAGE_CLASSES.index(name) for name in ("car", "truck", "bus", "ego")]
_CAR_CLASS = IMAGE_CLASSES.index("car")
_SKY_SEARCH_RANGE = 0.1  # as a fraction of the image's width
_MIN_COLOUR_MODEL_PIXELS = 50
_GRABCUT_MODEL_SHAPE = (1, 65)
_GRABCUT_ITERATIONS = 2
_MIN_EGO_FRAME_FRACTION = 0.7  # in which a pixel must show a vehicle to be the ego vehicle


class ImageSegmenter(Protocol):
    """The interface of `segmenter._target_`."""

    def label(self, image: UInt8[np.ndarray, "h w 3"], names: Sequence[str]) -> Int[np.ndarray, "h w"]:
        """Return each pixel's index into `names`."""


class MaskSource(Protocol):
    """A provider of image semantics."""

    origin: str  # recorded in the labels and the protocol
    is_exact: bool  # whether the masks override LiDAR, and already mark the ego vehicle

    def __call__(
        self, sample: DrivingSample, clip_name: str, camera_names: Sequence[str]
    ) -> UInt8[np.ndarray, "c h w"]:
        """Return indices into `IMAGE_CLASSES` for a sample of one timestamp, at the size of its dense labels."""


class DatasetMasks:
    """The sample's own semantics."""

    origin = "the dataset's own"
    is_exact = True

    def __call__(
        self, sample: DrivingSample, clip_name: str, camera_names: Sequence[str]
    ) -> UInt8[np.ndarray, "c h w"]:
        assert sample.semantics is not None
        return sample.semantics[0].numpy()


class DirectoryMasks:
    """`<directory>/<clip>/<camera>/<exposure in microseconds>.png`."""

    origin = "the user's masks, taken as model-labelled"
    is_exact = True

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory).expanduser()
        if not self.directory.is_dir():
            raise UserError(f"masks_dir={self.directory} is not a directory.")

    def __call__(
        self, sample: DrivingSample, clip_name: str, camera_names: Sequence[str]
    ) -> UInt8[np.ndarray, "c h w"]:
        exposures_us = (sample.start_us + (sample.times[0].double() * 1e6).round().long()).tolist()
        masks = [
            read_mask(self.directory / clip_name / camera_name / f"{exposure_us}.png", _get_dense_size(sample))
            for camera_name, exposure_us in zip(camera_names, exposures_us, strict=True)
        ]
        return torch.stack(masks).numpy()


class SegmenterMasks:
    """Masks from an open-vocabulary segmenter, with the sky refined.

    Args:
        make_segmenter: Called on first use, so that worker processes load their own model.
        prompts: The phrases that stand for each of `IMAGE_CLASSES`, whose names are written with underscores.
    """

    origin = "model-labelled by an open-vocabulary segmenter"
    is_exact = False

    def __init__(self, make_segmenter: Callable[[], ImageSegmenter], prompts: Mapping[str, Sequence[str]]) -> None:
        class_indices = {name.replace(" ", "_"): index for index, name in enumerate(IMAGE_CLASSES)}
        if unknown_names := [name for name in prompts if name not in class_indices]:
            raise make_unknown_choice_error("image class", unknown_names[0], class_indices)
        self.make_segmenter = make_segmenter
        self.phrases = [phrase for phrases in prompts.values() for phrase in phrases]
        self.phrase_classes = np.array([class_indices[name] for name in prompts for _ in prompts[name]], np.uint8)

    @cached_property
    def segmenter(self) -> ImageSegmenter:
        return self.make_segmenter()

    def __call__(
        self, sample: DrivingSample, clip_name: str, camera_names: Sequence[str]
    ) -> UInt8[np.ndarray, "c h w"]:
        images = sample.images[0].permute(0, 2, 3, 1).contiguous().numpy()
        phrase_indices = np.stack([np.asarray(self.segmenter.label(image, self.phrases)) for image in images])
        masks = resize_labels(torch.from_numpy(self.phrase_classes[phrase_indices]), _get_dense_size(sample)).numpy()
        return np.stack([refine_sky(image[::2, ::2].copy(), mask) for image, mask in zip(images, masks, strict=True)])


def refine_sky(image: UInt8[np.ndarray, "h w 3"], mask: UInt8[np.ndarray, "h w"]) -> UInt8[np.ndarray, "h w"]:
    """Grow the sky that touches the top edge to the skyline by GrabCut, since the segmenter's patches are coarse.

    Other sky, which is mostly a reflection in glass, becomes `IGNORE_LABEL`.
    """
    components = ndimage.label(mask == SKY_CLASS)[0]
    is_sky = np.isin(components, components[0][components[0] > 0])
    if min(is_sky.sum(), (~is_sky).sum()) >= _MIN_COLOUR_MODEL_PIXELS:
        is_near_sky = ndimage.distance_transform_edt(~is_sky) < _SKY_SEARCH_RANGE * mask.shape[1]
        trimap = np.select([is_sky, is_near_sky], [cv2.GC_FGD, cv2.GC_PR_BGD], cv2.GC_BGD).astype(np.uint8)
        background_model = np.zeros(_GRABCUT_MODEL_SHAPE)
        foreground_model = np.zeros(_GRABCUT_MODEL_SHAPE)
        cv2.setRNGSeed(0)
        cv2.grabCut(image, trimap, None, background_model, foreground_model, _GRABCUT_ITERATIONS, cv2.GC_INIT_WITH_MASK)
        is_sky = np.isin(trimap, (cv2.GC_FGD, cv2.GC_PR_FGD))
    return np.where(is_sky, np.uint8(SKY_CLASS), np.where(mask == SKY_CLASS, np.uint8(IGNORE_LABEL), mask))


def find_ego_pixels(masks: UInt8[np.ndarray, "t c h w"]) -> Bool[np.ndarray, "c h w"]:
    """Find the connected pixels that show a vehicle throughout a drive and touch the image's lower edge."""
    is_persistent = np.isin(masks, _VEHICLE_CLASSES).mean(0) >= _MIN_EGO_FRAME_FRACTION
    camera_components = [ndimage.label(camera_mask)[0] for camera_mask in is_persistent]
    return np.stack([np.isin(components, components[-1][components[-1] > 0]) for components in camera_components])


def apply_ego_mask(masks: UInt8[np.ndarray, "c h w"], is_ego: Bool[np.ndarray, "c h w"]) -> UInt8[np.ndarray, "c h w"]:
    """Label the pixels of `is_ego` as the ego vehicle, and any other pixel with that class as a car."""
    return np.where(is_ego, np.uint8(EGO_CLASS), np.where(masks == EGO_CLASS, np.uint8(_CAR_CLASS), masks))


def _get_dense_size(sample: DrivingSample) -> tuple[int, int]:
    return sample.dense_camera.height, sample.dense_camera.width
