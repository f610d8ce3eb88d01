"""nuScenes' token-linked JSON tables as sorted structured arrays, so that loading needs no search.

scenes: Name, token, the range of its samples, and the range of each channel's records.
samples: By scene and time, each with its keyframe record in every channel and the range of its boxes.
records: The cameras' and the LiDAR's `sample_data`, by scene, channel and time, each with its own ego pose.
boxes: By sample, and otherwise in the table's order.

A pose is a translation followed by a wxyz quaternion.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from scene4d.datamodules.driving.index_cache import ArrayIndex, load_or_build_index
from scene4d.io.driving import IGNORE_LABEL
from scene4d.io.files import read_json, wrap_read_errors
from scene4d.utils.errors import UserError

_ANNOTATION_TABLE_NAMES = ("sample_annotation", "instance")
_TABLE_NAMES = (
    *("scene", "sample", "sample_data", *_ANNOTATION_TABLE_NAMES),
    *("category", "attribute", "ego_pose", "calibrated_sensor", "sensor", "lidarseg"),
)
_MAX_ANNOTATION_INTERVAL_S = 1.5  # beyond this the benchmark leaves velocity undefined

Row = dict[str, Any]


@dataclass(frozen=True)
class TableSchema:
    """What a dataset's tables mean.

    Attributes:
        name: Part of the index's name.
        channels: The cameras, and then one LiDAR.
        box_labels: By category name. A label above `other_label` marks a region rather than an object.
        other_label: The label of every other category; the labels below it are scored.
        attributes: The box attributes that are kept.
        point_labels: The index into the point classes, by category name.
        may_omit_annotations: Whether the annotation tables may be absent, or link to rows that they lack.
    """

    name: str
    channels: tuple[str, ...]
    box_labels: Mapping[str, int]
    other_label: int
    attributes: tuple[str, ...] = ()
    point_labels: Mapping[str, int] = field(default_factory=dict)
    may_omit_annotations: bool = False


def open_tables(directory: Path, schema: TableSchema) -> ArrayIndex:
    """Open the cached index of the tables in `directory`, such as `v1.0-mini`, after building it if necessary."""
    if not directory.is_dir():
        raise UserError(
            f"{directory} does not exist. data.root must be the directory that holds {directory.name}/ and samples/."
        )
    optional_names = {"lidarseg", *(_ANNOTATION_TABLE_NAMES if schema.may_omit_annotations else ())}
    paths = [directory / f"{name}.json" for name in _TABLE_NAMES]
    if missing_names := [path.name for path in paths if not path.is_file() and path.stem not in optional_names]:
        raise UserError(f"{directory} lacks {', '.join(missing_names)}. Unpack the metadata archive again.")
    paths = [path for path in paths if path.is_file()]
    index_name = f"{schema.name}-{directory.name}-1"
    return load_or_build_index(index_name, paths, lambda: _build_index(directory, schema), schema)


def read_scene_names(directory: Path) -> set[str]:
    """Return the names in `scene.json`, without building the index."""
    with wrap_read_errors(directory / "scene.json", "a table of scenes"):
        return {row["name"] for row in read_json(directory / "scene.json")}


def _build_index(directory: Path, schema: TableSchema) -> dict[str, np.ndarray]:
    try:
        return _IndexBuilder(directory, schema).build_arrays()
    except KeyError as error:
        raise UserError(f"The tables in {directory} are inconsistent: they lack the entry {error}.") from error
    except (AttributeError, IndexError, OverflowError, TypeError, ValueError) as error:
        raise UserError(f"A table in {directory} has an entry that breaks nuScenes' schema: {error}.") from error


class _IndexBuilder:
    def __init__(self, directory: Path, schema: TableSchema) -> None:
        self.directory = directory
        self.schema = schema
        self.scenes = sorted(self.read_table("scene"), key=lambda row: row["name"])
        scene_indices = _index_by_token(self.scenes)
        self.samples = self.read_table("sample")
        self.samples.sort(key=lambda row: (scene_indices[row["scene_token"]], row["timestamp"]))
        self.sample_indices = _index_by_token(self.samples)
        self.sample_scenes = np.array([scene_indices[row["scene_token"]] for row in self.samples], np.int64)
        self.sample_times_us = np.array([row["timestamp"] for row in self.samples], np.int64)
        self.categories = self.read_table("category")

    def read_table(self, name: str, convert_row: Callable[[Row], Any] | None = None) -> list[Any]:
        """Parse a table. `convert_row` shrinks each row, or drops it with None: as dicts they take gigabytes."""
        path = self.directory / f"{name}.json"
        if not path.is_file():  # an optional table
            return []
        try:
            return [row for row in json.loads(path.read_text("utf-8-sig"), object_hook=convert_row) if row is not None]
        except ValueError as error:
            raise UserError(f"{path} is truncated or is not JSON ({error}). Unpack it again.") from error

    def build_arrays(self) -> dict[str, np.ndarray]:
        calibrations, records = self.build_sensor_tables()
        boxes = self.build_box_table()
        keyframe_records = self.find_keyframe_records(records)
        channel_count = len(self.schema.channels)
        record_streams = self.sample_scenes[records["sample"]] * channel_count + records["channel"]
        stream_ranges = _compute_row_ranges(record_streams, len(self.scenes) * channel_count)
        lidarseg_files = {row["sample_data_token"].encode(): row["filename"] for row in self.read_table("lidarseg")}
        lidar_tokens = records["token"][keyframe_records[:, -1]]
        return {
            "scenes": _make_table(
                name=_encode_strings([row["name"] for row in self.scenes]),
                token=_encode_strings([row["token"] for row in self.scenes]),
                samples=_compute_row_ranges(self.sample_scenes, len(self.scenes)),
                records=stream_ranges.reshape(len(self.scenes), -1, 2),
            ),
            "samples": _make_table(
                token=_encode_strings([row["token"] for row in self.samples]),
                time=self.sample_times_us,
                records=keyframe_records,
                boxes=_compute_row_ranges(boxes["sample"], len(self.samples)),
                lidarseg=_encode_strings([lidarseg_files.get(token, "") for token in lidar_tokens]),
            ),
            "records": records,
            "record_times": records["time"].copy(),  # searched often, so stored apart from the wide rows
            "calibrations": calibrations,
            "boxes": boxes,
            "point_class": self.build_point_class_lookup(),
        }

    def find_keyframe_records(self, records: np.ndarray) -> np.ndarray:
        """Return the [samples, channels] indices into `records`."""
        keyframe_records = np.full((len(self.samples), len(self.schema.channels)), -1)
        (indices,) = np.nonzero(records["is_key"])
        keyframe_records[records["sample"][indices], records["channel"][indices]] = indices
        if (keyframe_records < 0).any():
            sample, channel = np.argwhere(keyframe_records < 0)[0]
            raise UserError(
                f"{self.directory}: sample {self.samples[sample]['token']} has no {self.schema.channels[channel]} "
                "keyframe in sample_data."
            )
        return keyframe_records

    def build_point_class_lookup(self) -> np.ndarray:
        """Return the index into the point classes of each raw lidarseg value."""
        lookup = np.full(256, IGNORE_LABEL, np.uint8)
        for row in self.categories:
            if "index" in row and row["name"] in self.schema.point_labels:
                lookup[row["index"]] = self.schema.point_labels[row["name"]]
        return lookup

    def build_sensor_tables(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the tables `calibrations` and `records`, without the radars."""
        channel_names = {row["token"]: row["channel"] for row in self.read_table("sensor")}
        sensors = self.read_table("calibrated_sensor")
        sensors = [row for row in sensors if channel_names[row["sensor_token"]] in self.schema.channels]
        calibration_indices = _index_by_token(sensors)
        channels = np.array(
            [self.schema.channels.index(channel_names[row["sensor_token"]]) for row in sensors], np.int8
        )
        calibrations = _make_table(
            pose=np.array([row["translation"] + row["rotation"] for row in sensors], np.float64),
            matrix=np.array([row["camera_intrinsic"] or np.eye(3) for row in sensors], np.float64),
        )

        def convert_record(row: Row) -> tuple[Any, ...] | None:
            calibration_index = calibration_indices.get(row["calibrated_sensor_token"])
            if calibration_index is None:
                return None
            sample_index = self.sample_indices[row["sample_token"]]
            integers = (sample_index, calibration_index, row["timestamp"], row["is_key_frame"])
            is_camera = channels[calibration_index] < len(self.schema.channels) - 1
            size = (row["width"], row["height"]) if is_camera else (0, 0)
            return (*integers, *size), row["token"], row["filename"], row["ego_pose_token"]

        rows = self.read_table("sample_data", convert_record)
        integer_columns = np.array([row[0] for row in rows], np.int64).reshape(-1, 6).T
        sample, calibration, time_us, is_key, width, height = integer_columns
        tokens = _encode_strings([row[1] for row in rows])
        file_names = _encode_strings([row[2] for row in rows])
        pose_tokens = [row[3] for row in rows]
        del rows
        records = _make_table(
            sample=sample.astype(np.int32),
            channel=channels[calibration],
            calibration=calibration.astype(np.int32),
            time=time_us,
            is_key=is_key.astype(bool),
            size=np.stack([width, height], -1).astype(np.int32),
            pose=self.read_ego_poses(pose_tokens),
            token=tokens,
            file=file_names,
        )
        return calibrations, records[np.lexsort((time_us, channels[calibration], self.sample_scenes[sample]))]

    def read_ego_poses(self, tokens: list[str]) -> np.ndarray:
        required_tokens = set(tokens)

        def convert_pose(row: Row) -> tuple[Any, ...] | None:
            return (row["token"], (*row["translation"], *row["rotation"])) if row["token"] in required_tokens else None

        poses = dict(self.read_table("ego_pose", convert_pose))
        return np.array([poses[token] for token in tokens], np.float64).reshape(-1, 7)

    def build_box_table(self) -> np.ndarray:
        schema = self.schema
        category_labels = {
            row["token"]: schema.box_labels.get(row["name"], schema.other_label) for row in self.categories
        }
        attribute_indices = {
            row["token"]: self.schema.attributes.index(row["name"]) if row["name"] in self.schema.attributes else -1
            for row in self.read_table("attribute")
        }
        instances = self.read_table("instance")
        track_indices = _index_by_token(instances)

        def convert_box(row: Row) -> tuple[Any, ...]:
            attribute = attribute_indices[row["attribute_tokens"][0]] if row["attribute_tokens"] else -1
            point_count = row["num_lidar_pts"] + row["num_radar_pts"]
            sample_index = self.sample_indices[row["sample_token"]]
            integers = (sample_index, track_indices[row["instance_token"]], attribute, point_count)
            numbers = (*integers, *row["translation"], *row["rotation"], *row["size"])
            return numbers, row["token"], row["prev"], row["next"]

        rows = self.read_table("sample_annotation", convert_box)
        numbers = np.array([row[0] for row in rows], np.float64).reshape(-1, 14)
        sample, track, attribute, point_count = numbers[:, :4].astype(np.int32).T

        # The devkit's velocity: a central difference within the track, one-sided at its ends.
        row_indices = {row[1]: index for index, row in enumerate(rows)}

        def find_linked_row(token: str, own_token: str) -> int:
            is_track_end = not token or (schema.may_omit_annotations and token not in row_indices)
            return row_indices[own_token if is_track_end else token]

        previous_rows = np.array([find_linked_row(row[2], row[1]) for row in rows], np.int64)
        next_rows = np.array([find_linked_row(row[3], row[1]) for row in rows], np.int64)
        interval_counts = (previous_rows != np.arange(len(rows))).astype(int) + (next_rows != np.arange(len(rows)))
        times = 1e-6 * self.sample_times_us[sample]
        durations = times[next_rows] - times[previous_rows]
        durations[(interval_counts == 0) | (durations > interval_counts * _MAX_ANNOTATION_INTERVAL_S)] = np.nan
        boxes = _make_table(
            sample=sample,
            track=track,
            label=np.array([category_labels[row["category_token"]] for row in instances], np.int32)[track],
            attribute=attribute,
            points=point_count,
            pose=numbers[:, 4:11],
            size=numbers[:, 11:],  # width, length, height
            velocity=(numbers[next_rows, 4:6] - numbers[previous_rows, 4:6]) / durations[:, None],
        )
        return boxes[np.argsort(sample, kind="stable")]


def _index_by_token(rows: list[Row]) -> dict[str, int]:
    return {row["token"]: index for index, row in enumerate(rows)}


def _encode_strings(strings: list[str]) -> np.ndarray:
    return np.array([string.encode() for string in strings], bytes)


def _compute_row_ranges(sorted_group_ids: np.ndarray, group_count: int) -> np.ndarray:
    """Return the [group_count, 2] start and end of each group's rows."""
    bounds = np.searchsorted(sorted_group_ids, np.arange(group_count + 1))
    return np.stack([bounds[:-1], bounds[1:]], -1)


def _make_table(**columns: np.ndarray) -> np.ndarray:
    dtype = np.dtype([(name, column.dtype, column.shape[1:]) for name, column in columns.items()], align=True)
    table = np.zeros(len(next(iter(columns.values()))), dtype)
    for name, column in columns.items():
        table[name] = column
    return table
