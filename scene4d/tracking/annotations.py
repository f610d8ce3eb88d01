"""A dataset's keyframes with their ground-truth boxes, read without its images where the dataset allows."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float64
from torch import Tensor

from scene4d.datamodules.driving.nuscenes.source import NuScenes
from scene4d.datamodules.driving.recorded import RecordedSource
from scene4d.datamodules.driving.source import DrivingSource
from scene4d.geometry.boxes import Boxes
from scene4d.geometry.se3_torch import invert_pose, make_pose, quaternion_to_rotation
from scene4d.io.submission import make_boxes_from_columns

FrameKey = tuple[int, int]  # clip index, frame index


@dataclass(frozen=True)
class AnnotatedFrame:
    """A keyframe of a benchmark."""

    token: str
    time_us: int
    global_from_vehicle: Float64[Tensor, "4 4"]  # the identity in a recording without poses
    ground_truth: Boxes | None  # in the global frame; None if the frame is not labelled
    rack_from_global: Float64[Tensor, "racks 4 4"] | None = None  # maps each bicycle rack to the cube [-1, 1]^3


def map_tokens_to_keyframes(source: DrivingSource) -> dict[str, FrameKey]:
    """Return the keyframes by their name in a submission: nuScenes' sample token, or else `<clip>/<frame>`."""
    source = source.unwrap()
    keys = [
        (clip_index, int(frame_index))
        for clip_index, clip in enumerate(source.clips)
        for frame_index in np.flatnonzero(clip.is_keyframe)
    ]
    if isinstance(source, NuScenes):
        return dict(zip(source.read_annotations().tokens, keys, strict=True))
    return {_make_token(source, key): key for key in keys}


def read_annotated_frames(source: DrivingSource, keys: Iterable[FrameKey]) -> dict[FrameKey, AnnotatedFrame]:
    """Read those of `keys` that are keyframes, sorted by clip and time. Their boxes have the classes of `source`."""
    reader = source.unwrap()
    keyframe_keys = sorted((clip, frame) for clip, frame in keys if source.clips[clip].is_keyframe[frame])
    if isinstance(reader, NuScenes):
        frames = _read_nuscenes_frames(reader, set(keyframe_keys))
    else:
        frames = {key: _read_frame(reader, key) for key in keyframe_keys}
    for key, frame in frames.items():
        if frame.ground_truth is not None:
            frames[key] = replace(frame, ground_truth=source.convert_reader_boxes(frame.ground_truth))
    return frames


def _make_token(source: DrivingSource, key: FrameKey) -> str:
    clip_index, frame_index = key
    return f"{source.clips[clip_index].name}/{frame_index}"


def _read_frame(source: DrivingSource, key: FrameKey) -> AnnotatedFrame:
    clip_index, frame_index = key
    if isinstance(source, RecordedSource):
        frame = source.frame(clip_index, frame_index)
        time_us = frame.label_us
        global_from_vehicle = frame.global_from_vehicle
        boxes = source.boxes(clip_index, frame_index) if "boxes" in source.offers else None
    else:
        sample = source.load(clip_index, [frame_index], (2, 2), ["boxes"])
        time_us = int(sample.start_us) + round(float(sample.label_times[0]) * 1e6)
        global_from_vehicle = sample.global_from_world
        is_labelled = sample.has_boxes is not None and bool(sample.has_boxes[0])
        boxes = sample.boxes[0] if sample.boxes is not None and is_labelled else None
    if global_from_vehicle is None:
        global_from_vehicle = torch.eye(4, dtype=torch.float64)
    ground_truth = None if boxes is None else boxes[boxes.valid].transform(global_from_vehicle)
    return AnnotatedFrame(_make_token(source, key), time_us, global_from_vehicle, ground_truth)


def _read_nuscenes_frames(source: NuScenes, keys: set[FrameKey]) -> dict[FrameKey, AnnotatedFrame]:
    table = source.read_annotations()
    boxes = make_boxes_from_columns(
        translation=table.centre,
        size=table.size,
        rotation=table.rotation,
        velocity=table.velocity,
        label=table.label,
        attribute=table.attribute,
        track=table.track,
        score=np.ones(len(table.label)),
    )
    row_offsets = np.searchsorted(table.sample_index, np.arange(len(table.tokens) + 1))
    frames = {}
    for index, key in enumerate(zip(table.clip.tolist(), table.frame.tolist(), strict=True)):
        if key not in keys:
            continue
        rows = np.arange(row_offsets[index], row_offsets[index + 1])
        is_rack = table.label[rows] < 0
        rack_rows = rows[is_rack]
        rack_from_global = None
        if len(rack_rows):
            rotation = quaternion_to_rotation(torch.from_numpy(table.rotation[rack_rows]))
            rack_from_global = invert_pose(make_pose(rotation, boxes.centre[rack_rows]))
            rack_from_global[:, :3] *= 2 / boxes.size[rack_rows, :, None]
        scored_rows = rows[~is_rack & (table.point_count[rows] > 0)]
        frames[key] = AnnotatedFrame(
            token=table.tokens[index],
            time_us=int(table.times_us[index]),
            global_from_vehicle=torch.from_numpy(table.global_from_vehicle[index]),
            ground_truth=boxes[torch.from_numpy(scored_rows)] if "boxes" in source.offers else None,
            rack_from_global=rack_from_global,
        )
    return frames
