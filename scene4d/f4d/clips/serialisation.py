"""Conversion of one window's prediction to the tensors of its file. Compressing and writing need only the CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float64, UInt8
from torch import Tensor

from scene4d.f4d.clips.compression import compress_bytes
from scene4d.f4d.clips.store import (
    GAUSSIAN_ENCODINGS,
    MAP_ENCODINGS,
    StoredWindow,
    compute_tensor_checksum,
    serialise_boxes,
)
from scene4d.f4d.heads.gaussians import downsample_colours
from scene4d.f4d.prediction import Prediction
from scene4d.io.driving import IMAGE_CLASSES, DrivingSample
from scene4d.utils.errors import UserError
from scene4d.utils.threads import READER_COUNT, map_in_threads

_CHECKSUM_VALUE_COUNT = 4096  # of each tensor of a window


@dataclass(frozen=True)
class WindowLayout:
    """Where a window lies in its clip, and which of its rows are stored."""

    start: int  # the clip's index of the first row
    reference_times: Float64[Tensor, " t"]  # of camera 0, in seconds from the clip's first exposure
    new_rows: range  # those that the previous window lacks
    gaussian_rows: Sequence[int]


@dataclass
class PendingWindow:
    """A predicted window in host memory."""

    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    residuals: dict[str, UInt8[Tensor, " bytes"]]  # the tensors that are still to be compressed

    def write(self) -> StoredWindow:
        """Compress the window and write it atomically. Its memory is released."""
        names = list(self.residuals)
        frames = map_in_threads(compress_bytes, map(self.residuals.pop, names), READER_COUNT)
        tensors = self.tensors | dict(zip(names, frames, strict=True))
        samples = {
            name: tensor.flatten()[:: tensor.numel() // _CHECKSUM_VALUE_COUNT + 1] for name, tensor in tensors.items()
        }
        checksum = compute_tensor_checksum(samples)  # by which a clip recognises its windows
        StoredWindow.write(self.path, tensors, self.metadata | {"checksum": checksum})
        return StoredWindow(self.path)


def serialise_window(
    path: Path, layout: WindowLayout, inputs: DrivingSample, prediction: Prediction, scoring_state: dict[str, Tensor]
) -> PendingWindow:
    """Filter the maps of an unbatched `prediction` on its device, and copy everything to the host.

    `inputs` are the model's, on the same device. `scoring_state` is stored as it is.
    """
    assert prediction.world_from_camera is not None and prediction.world_from_vehicle is not None
    if not prediction.world_from_camera.isfinite().all():
        raise UserError("The model predicts poses that are not finite: its training has diverged.")
    camera = inputs.dense_camera
    # The float32 times of the sample move onto the clip's float64 clock.
    time_offsets = layout.reference_times - inputs.times[:, 0].cpu().double()
    tensors = scoring_state | {
        "frames": inputs.frames,
        "times": time_offsets[:, None] + inputs.times.cpu(),
        "label_times": time_offsets + inputs.label_times.cpu(),
        "intrinsics": camera.intrinsics,
        "distortion": camera.distortion,
        "world_from_camera": prediction.world_from_camera.double(),
        "world_from_vehicle": prediction.world_from_vehicle.double(),
        "vehicle_from_grid": torch.eye(4) if inputs.vehicle_from_grid is None else inputs.vehicle_from_grid,
    }
    if prediction.boxes:
        tensors |= serialise_boxes("boxes", prediction.boxes)
    if prediction.sky is not None and prediction.colour_response is not None:
        tensors["sky"] = prediction.sky.float()
        tensors["colour_response"] = prediction.colour_response.float()
    # From a GPU, a non-blocking copy goes to page-locked memory, at the full speed of the bus.
    residuals = {
        name: values.to("cpu", non_blocking=values.is_cuda)
        for name, values in _generate_residuals(layout, inputs, prediction)
    }
    if inputs.images.is_cuda:
        torch.cuda.current_stream(inputs.images.device).synchronize()
    metadata = {
        "start": layout.start,
        "first_new": layout.new_rows.start,
        "camera": {"width": camera.width, "height": camera.height, "lens": camera.lens},
    }
    return PendingWindow(path, metadata, {name: tensor.cpu() for name, tensor in tensors.items()}, residuals)


def downsample_images(images: UInt8[Tensor, "c 3 height width"]) -> UInt8[Tensor, "c h w 3"]:
    """Return one timestamp's images as a window stores them, at the size of the depth maps."""
    return (255 * downsample_colours(images)).round().byte()


def _generate_residuals(
    layout: WindowLayout, inputs: DrivingSample, prediction: Prediction
) -> Iterator[tuple[str, UInt8[Tensor, " bytes"]]]:
    if dense := prediction.dense:
        semantics = dense.semantics
        if semantics is None:
            semantics = torch.full_like(dense.depth, IMAGE_CLASSES.index("other"), dtype=torch.uint8)
        for name, maps in {"depth": dense.depth, "confidence": dense.confidence, "semantics": semantics}.items():
            for row, row_maps in enumerate(maps):
                yield f"{name}.{row}", MAP_ENCODINGS[name].encode(row_maps)
        for row in layout.new_rows:
            yield f"colours.{row}", MAP_ENCODINGS["colours"].encode(downsample_images(inputs.images[row]))
    if prediction.occupancy and prediction.occupancy.labels is not None:
        for row in layout.new_rows:
            yield f"occupancy.{row}", prediction.occupancy.labels[row].flatten()
    if prediction.gaussians:
        for row in layout.gaussian_rows:
            for field, encoding in GAUSSIAN_ENCODINGS.items():
                yield f"gaussians.{row}.{field}", encoding.encode(getattr(prediction.gaussians, field)[row])
