"""Cropping or padding of a source's images to the model's aspect ratio, instead of stretching them."""

from collections.abc import Collection, Sequence

import numpy as np
import torch

from scene4d.datamodules.driving.augment import crop_window
from scene4d.datamodules.driving.camera_order import SourceWrapper
from scene4d.datamodules.driving.source import DrivingSource, LabelKind
from scene4d.datamodules.driving.window_transforms import mask_unseen_labels
from scene4d.io.driving import DrivingSample
from scene4d.utils.errors import UserError

Size = tuple[int, int]  # height and width in pixels


def fit_images(source: DrivingSource, image_fit: str, image_size: Size) -> DrivingSource:
    """Return `source` for a model with `image_fit` ("stretch", "crop" or "pad") and `image_size`."""
    return source if image_fit == "stretch" else FittedSource(source, image_fit, image_size)


class FittedSource(SourceWrapper):
    """Scales each camera alike on both axes, and then crops or pads it about its centre to `image_size`.

    A window that is loaded at another size shows the same field of view. With "crop", a box outside every cropped
    image becomes padding in the sample; the benchmarks still count it.
    """

    def __init__(self, source: DrivingSource, image_fit: str, image_size: Size) -> None:
        super().__init__(source, source.camera_names)
        if source.get_image_sizes(0) is None:
            raise UserError(f"model.image_fit={image_fit} needs {type(source).__name__}.get_image_sizes.")
        self.image_fit = image_fit
        self.image_size = image_size
        self.protocol["image_fit"] = image_fit

    def rebuild_with_cameras(self, camera_names: tuple[str, ...]) -> "FittedSource | None":
        source = self.source.rebuild_with_cameras(camera_names)
        return None if source is None else FittedSource(source, self.image_fit, self.image_size)

    def get_image_sizes(self, clip: int) -> list[Size]:
        """Return the size of each cropped or padded image at the recorded resolution."""
        scales = map(self._compute_scale, self._get_recorded_sizes(clip))
        return [_scale_size(self.image_size, 1 / scale, 1 / scale) for scale in scales]

    def load_in_source_order(
        self, clip: int, frames: Sequence[int], size: Size, labels: Collection[LabelKind]
    ) -> DrivingSample:
        cameras_by_scaled_size: dict[Size, list[int]] = {}
        for camera, recorded_size in enumerate(self._get_recorded_sizes(clip)):
            scale = self._compute_scale(recorded_size)
            cameras_by_scaled_size.setdefault(_scale_size(recorded_size, scale, scale), []).append(camera)
        # A source loads all its cameras at one size, so a rig is loaded once for each of its aspect ratios.
        (first_scaled_size, _), *other_groups = cameras_by_scaled_size.items()
        sample = self._load_centre(clip, frames, first_scaled_size, size, labels)
        dense_labels = [kind for kind in labels if kind in ("depth", "semantics")]
        for scaled_size, cameras in other_groups:
            other = self._load_centre(clip, frames, scaled_size, size, dense_labels)
            sample.camera.intrinsics[cameras] = other.camera.intrinsics[cameras]
            for name, field in sample.get_image_fields().items():
                field[:, cameras] = getattr(other, name)[:, cameras]
        return mask_unseen_labels(sample, None) if self.image_fit == "crop" else sample

    def _get_recorded_sizes(self, clip: int) -> list[Size]:
        sizes = self.source.get_image_sizes(clip)
        assert sizes is not None
        return sizes

    def _compute_scale(self, recorded_size: Size) -> float:
        """Return the factor at which an image covers `image_size` ("crop"), or fits inside it ("pad")."""
        scales = (self.image_size[0] / recorded_size[0], self.image_size[1] / recorded_size[1])
        return max(scales) if self.image_fit == "crop" else min(scales)

    def _load_centre(
        self, clip: int, frames: Sequence[int], scaled_size: Size, size: Size, labels: Collection[LabelKind]
    ) -> DrivingSample:
        """`scaled_size` is that of the whole image when `size` is `image_size`."""
        zooms = np.divide(size, self.image_size)
        load_size = _scale_size(scaled_size, *zooms)
        sample = self.source.load(clip, frames, load_size, labels)
        if self.image_fit == "pad":
            dense_shape = (*sample.images.shape[:2], load_size[0] // 2, load_size[1] // 2)
            sample.is_padding = torch.zeros(dense_shape, dtype=torch.bool)
        dense_offsets = np.trunc(np.subtract(scaled_size, self.image_size) / 4)  # the dense labels have half the size
        top, left = (2 * np.round(dense_offsets * zooms).astype(int)).tolist()
        return crop_window(sample, top, left, size)


def _scale_size(size: Size, vertical_scale: float, horizontal_scale: float) -> Size:
    """Round to even sides."""
    return 2 * max(round(size[0] * vertical_scale / 2), 1), 2 * max(round(size[1] * horizontal_scale / 2), 1)
