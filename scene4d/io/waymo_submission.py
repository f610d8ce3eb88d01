"""Waymo's detection files: the `Objects` message that its tools read, and the archive that its leaderboard takes."""

import io
import itertools
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float64

from scene4d.geometry.boxes import Boxes
from scene4d.io.files import atomic_write, wrap_read_errors
from scene4d.io.protobuf import build_message_classes
from scene4d.utils.errors import UserError

WaymoFrameId = tuple[str, int]  # the segment's context name, and the frame's timestamp in microseconds

OBJECTS_FILE_NAME = "detections.bin"
ARCHIVE_FILE_NAME = "waymo_submission.tar.gz"
BOX_MESSAGE = "x:1:double y:2:double z:3:double width:4:double length:5:double height:6:double heading:7:double"
OBJECT_TYPES = (1, 2, 4)  # of vehicle, pedestrian and cyclist, which are the labels 0, 1 and 2
_MESSAGES = {
    "Objects": "objects:1:Object*",
    "Object": "label:1:Label score:2:float context_name:4:string time_us:5:int64",
    "Label": "box:1:Box type:3:int32",
    "Box": BOX_MESSAGE,
    # `results` is an Objects message, which has the wire format of its bytes.
    "Submission": "task:1:int32 method_name:2:string authors:3:string* affiliation:4:string description:5:string "
    "method_link:6:string past_frames:9:int32 future_frames:10:int32 results:11:bytes sensor_type:12:int32 "
    "account_name:13:string object_types:14:int32*",
}
_BOX_FIELDS = ("x", "y", "z", "length", "width", "height", "heading")
_CAMERA_ONLY_TASK = 6
_ALL_CAMERAS_SENSOR = 3
_FRAMES_PER_SHARD = 1000  # a message must stay under 2 GB


def get_box_geometry(box: Any) -> tuple[float, ...]:
    """Return the x, y, z, length, width, height and heading of a `BOX_MESSAGE`."""
    return box.x, box.y, box.z, box.length, box.width, box.height, box.heading


def make_waymo_boxes(geometry: Float64[np.ndarray, "n 7"], types: np.ndarray, scores: np.ndarray) -> Boxes:
    """Convert rows of `get_box_geometry`. Boxes that are not of `OBJECT_TYPES`, such as signs, are left out."""
    rows, labels = np.nonzero(types[:, None] == np.array(OBJECT_TYPES))
    values = torch.from_numpy(geometry[rows])
    return Boxes(
        centre=values[:, :3],
        size=values[:, 3:6],
        yaw=values[:, 6],
        velocity=torch.full((len(rows), 2), torch.nan, dtype=torch.float64),
        label=torch.from_numpy(labels),
        attribute=torch.full((len(rows),), -1),
        track=torch.full((len(rows),), -1),
        score=torch.from_numpy(scores[rows]),
    )


def read_waymo_objects(path: Path) -> dict[WaymoFrameId, Boxes]:
    """Return the boxes of each frame that has any, in its vehicle frame."""
    objects_class = _get_message_classes()["Objects"]
    rows_by_frame = defaultdict(list)
    with wrap_read_errors(path, "a Waymo Objects message"):
        for item in objects_class.FromString(path.read_bytes()).objects:
            score = item.score if item.HasField("score") else 1.0  # the default in Waymo's schema
            row = *get_box_geometry(item.label.box), item.label.type, score
            rows_by_frame[item.context_name, item.time_us].append(row)
    boxes = {}
    for (context_name, time_us), rows in rows_by_frame.items():
        values = np.array(rows, np.float64)
        is_valid = np.isfinite(values).all(1) & (values[:, 3:6] > 0).all(1) & (values[:, 8] >= 0) & (values[:, 8] <= 1)
        if not is_valid.all():
            *geometry, _, score = rows[is_valid.argmin()]
            raise UserError(
                f"{path}, segment {context_name!r} at {time_us}: a box needs finite values, positive sizes and a score "
                f"in 0..1, got {dict(zip(_BOX_FIELDS, geometry, strict=True))} and the score {score:g}."
            )
        boxes[context_name, time_us] = make_waymo_boxes(values[:, :7], values[:, 7], values[:, 8])
    return boxes


def write_waymo_objects(path: Path, frames: Iterable[tuple[WaymoFrameId, Boxes]]) -> None:
    """Write vehicle-frame boxes, one frame at a time. Concatenated messages are one message."""
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines(itertools.starmap(_serialise_frame, frames))


def write_waymo_archive(path: Path, frames: Iterable[tuple[WaymoFrameId, Boxes]], metadata: Mapping[str, Any]) -> None:
    """Write shards of camera-only `Submission` messages as a .tar.gz. `metadata` holds their other fields."""
    submission = _get_message_classes()["Submission"](
        task=_CAMERA_ONLY_TASK, sensor_type=_ALL_CAMERAS_SENSOR, object_types=OBJECT_TYPES, **metadata
    )
    messages = itertools.starmap(_serialise_frame, frames)
    shards = iter(lambda: list(itertools.islice(messages, _FRAMES_PER_SHARD)), [])
    with atomic_write(path) as temporary_path, tarfile.open(temporary_path, "w:gz", compresslevel=1) as archive:
        for index, shard in enumerate(shards):
            submission.results = b"".join(shard)
            content = submission.SerializeToString()
            member = tarfile.TarInfo(f"submission/part{index}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def _serialise_frame(frame_id: WaymoFrameId, boxes: Boxes) -> bytes:
    context_name, time_us = frame_id
    message = _get_message_classes()["Objects"]()
    geometries = torch.cat([boxes.centre, boxes.size, boxes.yaw[:, None]], 1).tolist()
    for geometry, label, score in zip(geometries, boxes.label.tolist(), boxes.score.tolist(), strict=True):
        fields = {"box": dict(zip(_BOX_FIELDS, geometry, strict=True)), "type": OBJECT_TYPES[label]}
        message.objects.add(label=fields, score=score, context_name=context_name, time_us=time_us)
    return message.SerializeToString()


@cache
def _get_message_classes() -> dict[str, Any]:
    return build_message_classes(_MESSAGES)
