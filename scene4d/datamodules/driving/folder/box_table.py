"""`boxes.csv`: the box annotations of one clip."""

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float64, Int64
from scipy.spatial.transform import Rotation

from scene4d.datamodules.driving.folder.rig import RigFile
from scene4d.datamodules.driving.folder.timestamps import (
    convert_to_microseconds,
    parse_time,
    validate_clock,
)
from scene4d.datamodules.driving.frame_association import MAX_FRAME_OFFSET_US
from scene4d.datamodules.driving.timeline import BoxTimeline, PoseTimeline
from scene4d.io.files import wrap_read_errors
from scene4d.utils.errors import UserError, make_unknown_choice_error

_NUMBER_COLUMNS = ("x", "y", "z", "length", "width", "height", "yaw")
_REQUIRED_COLUMNS = ("time", "class", *_NUMBER_COLUMNS)
_DELIMITERS = ",;\t"
_COMMENT_PREFIXES = ("#", "%", "//")

_MAX_YAW_RADIANS = 4 * np.pi  # the sum of two angles in 0..2 pi
# An object that is this fast (m/s) and this elongated is a vehicle, and is assumed to move along its heading.
_MIN_HEADING_SPEED = 5.0
_MIN_HEADING_ELONGATION = 1.5
_MAX_HEADING_SPEED = 60.0  # a higher speed comes from a wrong length unit, which the rig checks report
_MIN_HEADING_SAMPLE_COUNT = 3
_MAX_ALIGNED_SINE = 0.1
_MIN_MISALIGNED_SINE = 0.3


@dataclass(frozen=True)
class BoxTable:
    """The annotated times of a clip, including those without objects, and the boxes at them."""

    annotated_times_us: Int64[np.ndarray, "annotated"]
    timeline: BoxTimeline  # without poses, each box is in the vehicle frame of its own time


def read_box_table(
    path: Path, rig: RigFile, poses: PoseTimeline | None, frame_times_us: Int64[np.ndarray, "frames"]
) -> BoxTable:
    """Read and validate `boxes.csv`. Rows at times for which `poses` has no pose are left out."""
    rows = _read_rows(path)
    if not rows:
        raise UserError(
            f"{path} has no rows. Delete it if the clip is not annotated, or add a row with the time alone for each "
            "annotated frame without objects."
        )
    times = [parse_time(cells["time"], location) for location, cells in rows]
    validate_clock(np.array(times, np.float64), rig, frame_times_us, path)
    row_times_us = convert_to_microseconds(times, rig, path)
    has_pose = poses.covers_times(row_times_us, MAX_FRAME_OFFSET_US) if poses else np.ones(len(rows), bool)

    box_times_us = []
    box_numbers = []
    box_labels = []
    track_names = []
    tracked_boxes: dict[tuple[int, str], tuple[int, list[float]]] = {}
    for (location, cells), time_us, is_covered in zip(rows, row_times_us.tolist(), has_pose, strict=True):
        track_name = cells.get("track", "")
        if not track_name and not any(cells[name] for name in ("class", *_NUMBER_COLUMNS)):
            continue  # a time alone marks an annotated frame without objects
        box = _parse_box(cells, rig, location)
        if track_name and (time_us, track_name) in tracked_boxes:
            if tracked_boxes[time_us, track_name] == box:
                continue
            raise UserError(
                f"{location}: track '{track_name}' has another box at the time {cells['time']}. "
                "Give each object its own track, or leave the cell empty."
            )
        tracked_boxes[time_us, track_name] = box
        if is_covered:
            box_times_us.append(time_us)
            box_labels.append(box[0])
            box_numbers.append(box[1])
            track_names.append(track_name)

    times_us = np.array(box_times_us, np.int64)
    numbers = np.array(box_numbers).reshape(-1, len(_NUMBER_COLUMNS))
    yaw = np.radians(numbers[:, 6]) if rig.yaw_unit == "deg" else numbers[:, 6]
    vehicle_from_box = np.tile(np.eye(4), (len(times_us), 1, 1))
    if len(times_us):
        vehicle_from_box[:, :3, :3] = Rotation.from_rotvec(yaw[:, None] * [0, 0, 1]).as_matrix()
        vehicle_from_box[:, :3, 3] = numbers[:, :3]
    track = np.unique(["", *track_names], return_inverse=True)[1][1:] - 1  # the empty name sorts first, and becomes -1
    global_from_box = poses(times_us).numpy() @ vehicle_from_box if poses else vehicle_from_box
    timeline = BoxTimeline(times_us, global_from_box, numbers[:, 3:6], np.array(box_labels, np.int64), track)
    if not poses:
        timeline.velocity[:] = np.nan  # it would be relative to the moving vehicle
    if rig.yaw_unit is None:
        _validate_yaw_is_in_radians(yaw, timeline, path, rig)
    return BoxTable(np.unique(row_times_us[has_pose]), timeline)


def _parse_box(cells: dict[str, str], rig: RigFile, location: str) -> tuple[int, list[float]]:
    """Return a row's class index and its values of `_NUMBER_COLUMNS`."""
    class_names = [name.casefold() for name in rig.classes]
    if cells["class"].casefold() not in class_names:
        error = make_unknown_choice_error("class", cells["class"], rig.classes)
        raise UserError(f"{location}: {error} See `classes` in {rig.path}.")
    numbers = []
    for name in _NUMBER_COLUMNS:
        try:
            number = float(cells[name])
        except ValueError:
            number = np.nan
        is_size = name in ("length", "width", "height")
        if not np.isfinite(number) or (is_size and number <= 0):
            raise UserError(
                f"{location}: {name} must be a {'positive' if is_size else 'finite'} number, such as 1.5, "
                f"got '{cells[name]}'."
            )
        numbers.append(number)
    return class_names.index(cells["class"].casefold()), numbers


def _validate_yaw_is_in_radians(yaw: Float64[np.ndarray, "n"], timeline: BoxTimeline, path: Path, rig: RigFile) -> None:
    advice = f"Set yaw_unit: deg in {rig.path}, or yaw_unit: rad if they are radians."
    if np.abs(yaw).max(initial=0) > _MAX_YAW_RADIANS:
        raise UserError(f"{path}: yaw reaches {yaw[np.abs(yaw).argmax()]:g}, which implies degrees. {advice}")
    # On a straight road every yaw is small. Compare the headings of moving vehicles with their velocities instead.
    speeds = np.linalg.norm(timeline.velocity[:, :2], axis=1)
    is_moving = (speeds > _MIN_HEADING_SPEED) & (speeds < _MAX_HEADING_SPEED)
    is_moving &= timeline.size[:, 0] > _MIN_HEADING_ELONGATION * timeline.size[:, 1]
    if is_moving.sum() < _MIN_HEADING_SAMPLE_COUNT:
        return
    heading = np.arctan2(timeline.global_from_box[:, 1, 0], timeline.global_from_box[:, 0, 0])
    slip_angle = heading - np.arctan2(timeline.velocity[:, 1], timeline.velocity[:, 0])
    error_as_radians = np.median(np.abs(np.sin(slip_angle))[is_moving])
    error_as_degrees = np.median(np.abs(np.sin(slip_angle - yaw + np.radians(yaw)))[is_moving])
    if error_as_degrees < _MAX_ALIGNED_SINE and error_as_radians > _MIN_MISALIGNED_SINE:
        raise UserError(f"{path}: moving vehicles point along their velocity only if yaw is read as degrees. {advice}")


def _read_rows(path: Path) -> list[tuple[str, dict[str, str]]]:
    """Return each row's location, for error messages, and its cells by lower-case column name.

    Only a whole line can be a comment, so a name may contain `#`. The header determines the delimiter.
    """
    with wrap_read_errors(path, "UTF-8 text"):
        text = path.read_text(encoding="utf-8-sig")
    column_names: list[str] = []
    delimiter = ","
    rows = []
    for line_number, line in enumerate(text.split("\n"), 1):
        location = f"{path}, line {line_number}"
        is_comment = line.lstrip().startswith(_COMMENT_PREFIXES)
        if not line.strip(f'{_DELIMITERS}" ') or (is_comment and not column_names):
            continue
        if not column_names:
            delimiter = max(_DELIMITERS, key=line.count)
            column_names = _parse_header(_split_cells(line, delimiter, location), location)
            continue
        if is_comment:
            if _may_be_box(line, delimiter, column_names[0]):
                raise UserError(
                    f"{location} starts with '{line.split(delimiter)[0].strip()}', and may be a comment or a box. "
                    "Delete the line, or correct its first cell; put a name that starts with # in quotes."
                )
            continue
        cells = _split_cells(line, delimiter, location)
        if any(cells[len(column_names) :]):
            raise UserError(f"{location}: more cells than the {len(column_names)} columns.")
        rows.append((location, dict.fromkeys(column_names, "") | dict(zip(column_names, cells, strict=False))))
    if not column_names:
        raise UserError(f"{path} is empty. Its first row must name the columns {', '.join(_REQUIRED_COLUMNS)}.")
    return rows


def _may_be_box(line: str, delimiter: str, first_column_name: str) -> bool:
    """Return whether a line with a comment prefix is as long as a row, and is not a row that was commented out."""
    if line.count(delimiter) < len(_REQUIRED_COLUMNS) - 1:
        return False
    try:
        float(line.split(delimiter)[0].lstrip("#%/ "))
    except ValueError:  # such as a spreadsheet's #VALUE!
        return True
    return first_column_name not in ("time", *_NUMBER_COLUMNS)


def _split_cells(line: str, delimiter: str, location: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error as error:
        raise UserError(f"{location}: {error}.") from error


def _parse_header(cells: list[str], location: str) -> list[str]:
    column_names = [cell.casefold() for cell in cells]
    if missing_names := [name for name in _REQUIRED_COLUMNS if name not in column_names]:
        raise UserError(f"{location}: the first row must name the columns, and lacks {', '.join(missing_names)}.")
    if duplicates := [name for name in (*_REQUIRED_COLUMNS, "track") if column_names.count(name) > 1]:
        raise UserError(f"{location}: the column {duplicates[0]} occurs more than once.")
    if "track" not in column_names and (variants := [name for name in column_names if name.startswith("track")]):
        raise UserError(f"{location}: the column '{variants[0]}' would be ignored. Name it track.")
    return column_names
