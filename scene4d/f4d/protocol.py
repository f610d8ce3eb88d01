"""The protocol of driving metrics, shared by `train`, `eval` and `predict`: whatever changes a metric's meaning."""

from collections.abc import Collection
from typing import Any

import numpy as np

from scene4d.datamodules.driving.source import DrivingSource
from scene4d.f4d.training_data import TrainingData

_ALIGNMENT = "depth: none, or by each window's median if named aligned; ate_cm: Sim(3) per clip"


def make_driving_protocol(
    source: DrivingSource,
    *,
    sample_count: int,
    clip_indices: Collection[int],
    uses_future_frames: bool,
    training_data: TrainingData,
    keyframe_count: int | None = None,
) -> dict[str, Any]:
    """Return the source's protocol, extended by how its frames were predicted and scored.

    Args:
        source: The scored split.
        sample_count: The number of scored timestamps.
        clip_indices: The indices of the scored clips in `source.clips`.
        uses_future_frames: Whether the prediction for a timestamp can depend on later frames.
        training_data: What the model was trained on.
        keyframe_count: The number of scored keyframes, if it can be less than all those of `clip_indices`.
    """
    protocol = source.protocol | {"samples": sample_count, "alignment": _ALIGNMENT, "future_frames": uses_future_frames}
    if "poses" in protocol:  # the commands use that key for the setting `poses`
        protocol["dataset_poses"] = protocol.pop("poses")
    if subset := _describe_subset(source, clip_indices, keyframe_count):
        protocol["subset"] = f"{subset}, within {protocol['subset']}" if "subset" in protocol else subset
    if not training_data.splits:
        protocol["training_data"] = "not recorded in the checkpoint"
    elif training_clip_count := training_data.count_training_clips(source, clip_indices):
        protocol["trained_on"] = (
            f"{training_clip_count} of the {len(clip_indices)} scored clips: these are scores on training frames"
        )
    return protocol


def _describe_subset(source: DrivingSource, clip_indices: Collection[int], keyframe_count: int | None) -> str | None:
    if keyframe_count is None:
        is_subset = len(clip_indices) < len(source.clips)
        return f"{len(clip_indices)} of {len(source.clips)} clips" if is_subset else None
    total_count = sum(int(np.count_nonzero(clip.is_keyframe)) for clip in source.clips)
    return f"{keyframe_count} of {total_count} keyframes" if keyframe_count < total_count else None
