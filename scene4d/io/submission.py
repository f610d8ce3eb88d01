"""The nuScenes submission format for detections and tracks. Other datasets use it with their own class names."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Float64, Int64

from scene4d.geometry.boxes import Boxes
from scene4d.geometry.se3_torch import quaternion_to_rotation
from scene4d.io.driving import LabelSpec
from scene4d.io.files import atomic_write, read_json
from scene4d.utils.errors import UserError, make_unknown_choice_error

SubmissionKind = Literal["detection", "tracking"]
CAMERA_ONLY_META = {"use_camera": True, "use_lidar": False, "use_radar": False, "use_map": False, "use_external": True}
_SIZE_PERMUTATION = [1, 0, 2]  # between the file's (width, length, height) and our (length, width, height)


@dataclass
class Submission:
    """The content of a submission file."""

    kind: SubmissionKind
    boxes: dict[str, Boxes]  # by sample token; in the global frame, float64
    meta: Mapping[str, Any]


def make_boxes_from_columns(
    *,
    translation: Float64[np.ndarray, "n 3"],
    size: Float64[np.ndarray, "n 3"],
    rotation: Float64[np.ndarray, "n 4"],
    velocity: Float64[np.ndarray, "n 2"],
    label: Int64[np.ndarray, "n"],
    attribute: Int64[np.ndarray, "n"],
    track: Int64[np.ndarray, "n"],
    score: Float64[np.ndarray, "n"],
) -> Boxes:
    """Convert from nuScenes' conventions: `size` is (width, length, height), and `rotation` a wxyz quaternion."""
    heading = quaternion_to_rotation(torch.from_numpy(rotation))[..., 0]
    return Boxes(
        centre=torch.from_numpy(translation),
        size=torch.from_numpy(size[:, _SIZE_PERMUTATION]),
        yaw=torch.atan2(heading[:, 1], heading[:, 0]),
        velocity=torch.from_numpy(velocity),
        label=torch.from_numpy(label),
        attribute=torch.from_numpy(attribute),
        track=torch.from_numpy(track),
        score=torch.from_numpy(score),
    )


def make_box_records(token: str, boxes: Boxes, kind: SubmissionKind, spec: LabelSpec) -> list[dict[str, Any]]:
    """Return the JSON records of the `boxes` [n] of the sample `token`."""
    half_yaw = boxes.yaw.double() / 2
    zeros = torch.zeros_like(half_yaw)
    columns = {
        "translation": boxes.centre.tolist(),
        "size": boxes.size[:, _SIZE_PERMUTATION].tolist(),
        "rotation": torch.stack([half_yaw.cos(), zeros, zeros, half_yaw.sin()], -1).tolist(),
        "velocity": boxes.velocity.nan_to_num(0.0).tolist(),
        f"{kind}_name": [spec.box_classes[label] for label in boxes.label.tolist()],
        f"{kind}_score": boxes.score.tolist(),
    }
    if kind == "tracking":
        columns["tracking_id"] = [str(track_id) for track_id in boxes.track.tolist()]
    else:
        attribute_names = (*spec.attributes, "")  # index -1 is no attribute
        columns["attribute_name"] = [attribute_names[index] for index in boxes.attribute.tolist()]
    rows = zip(*columns.values(), strict=True)
    return [{"sample_token": token, **dict(zip(columns, row, strict=True))} for row in rows]


def read_submission(path: Path, spec: LabelSpec) -> Submission:
    """Read detections or tracks whose class and attribute names are those of `spec`."""
    content = read_json(path)
    results = content.get("results") if isinstance(content, dict) else None
    if not isinstance(results, dict) or not all(isinstance(records, list) for records in results.values()):
        raise UserError(f'{path} is not a submission: it needs "results", a list of boxes for each sample token.')
    first_record: Any = next((record for records in results.values() for record in records), {})
    is_tracking = isinstance(first_record, dict) and "tracking_id" in first_record
    kind: SubmissionKind = "tracking" if is_tracking else "detection"
    track_ids: dict[str, int] = {}
    boxes = {}
    for token in list(results):
        try:
            # A split has millions of records, so each sample's are freed once they are parsed.
            boxes[token] = _parse_sample(token, results.pop(token), kind, spec, track_ids)
        except KeyError as error:
            raise UserError(f"{path}, sample {token}: a box lacks {error}.") from error
        except (UserError, TypeError) as error:
            raise UserError(f"{path}, sample {token}: {error}") from error
    return Submission(kind, boxes, content.get("meta") or CAMERA_ONLY_META)


def write_submission(
    path: Path,
    kind: SubmissionKind,
    samples: Iterable[tuple[str, Boxes]],
    spec: LabelSpec,
    meta: Mapping[str, Any] = CAMERA_ONLY_META,
) -> None:
    """Write `samples`, pairs of a sample token and its boxes in the global frame, one at a time."""
    with atomic_write(path) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        file.write(f'{{"meta": {json.dumps(meta)}, "results": {{')
        for index, (token, boxes) in enumerate(samples):
            separator = "," if index else ""
            records = make_box_records(token, boxes, kind, spec)
            file.write(f"{separator}\n{json.dumps(token)}: {json.dumps(records)}")
        file.write("\n}}\n")


def _parse_sample(
    token: str, records: list[dict], kind: SubmissionKind, spec: LabelSpec, track_ids: dict[str, int]
) -> Boxes:
    """Parse one sample by columns. Each new `tracking_id` is added to `track_ids` with the next integer."""
    for record in records:
        if record["sample_token"] != token:
            raise UserError(f"a box listed here has another sample_token, {record['sample_token']!r}.")
    size = _parse_numbers(records, "size", 3)
    if (size <= 0).any():
        raise UserError(f"size must be positive, got {size[(size <= 0).any(1)][0].tolist()}.")
    rotation = _parse_numbers(records, "rotation", 4)
    if not rotation.any(1).all():
        raise UserError("rotation must be a wxyz quaternion, got [0, 0, 0, 0].")

    attribute = np.full(len(records), -1)
    track = np.full(len(records), -1)
    if kind == "tracking":
        names = [str(record["tracking_id"]) for record in records if record["tracking_id"] not in (None, "")]
        if len(names) < len(records):
            raise UserError("tracking_id must be a name or a number, got an empty one.")
        if len(set(names)) < len(names):
            raise UserError(f"two boxes have the same tracking_id, {max(names, key=names.count)!r}.")
        track = np.array([track_ids.setdefault(name, len(track_ids)) for name in names], np.int64)
    else:
        names = [record["attribute_name"] for record in records]
        attribute = _find_name_indices(names, ("", *spec.attributes), "attribute") - 1
    return make_boxes_from_columns(
        translation=_parse_numbers(records, "translation", 3),
        size=size,
        rotation=rotation,
        velocity=_parse_numbers(records, "velocity", 2, allow_nan=True),
        label=_find_name_indices([record[f"{kind}_name"] for record in records], spec.box_classes, "class"),
        attribute=attribute,
        track=track,
        score=_parse_numbers(records, f"{kind}_score"),
    )


def _parse_numbers(records: list[dict], key: str, *shape: int, allow_nan: bool = False) -> np.ndarray:
    """Return the values of `key` as a float64 array [len(records), *shape]."""

    def convert(values: list) -> np.ndarray | None:
        try:
            array = np.array(values, np.float64).reshape(len(values), *shape)
        except (ValueError, OverflowError):
            return None
        is_valid = ~np.isinf(array) if allow_nan else np.isfinite(array)
        return array if is_valid.all() else None

    values = [record[key] for record in records]
    array = convert(values)
    if array is None:
        requirement = f"{shape[0]} finite numbers" if shape else "a finite number"
        invalid_value = next((value for value in values if convert([value]) is None), values[0])
        raise UserError(f"{key} must be {requirement}, got {invalid_value!r:.80}.")
    return array


def _find_name_indices(names: list[str], known_names: Sequence[str], description: str) -> np.ndarray:
    indices = {name: index for index, name in enumerate(known_names)}
    if unknown_names := set(names) - indices.keys():
        raise make_unknown_choice_error(description, unknown_names.pop(), filter(None, known_names))
    return np.array([indices[name] for name in names], np.int64)
