"""Waymo's 3D camera-only detection benchmark: its ground truth, its LET metrics and its frame identifiers."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from scene4d.datamodules.driving.source import DrivingSource
from scene4d.datamodules.driving.waymo.segment import CAMERAS
from scene4d.datamodules.driving.waymo.source import Waymo
from scene4d.geometry.boxes import Boxes
from scene4d.geometry.se3_torch import transform_points
from scene4d.io.waymo_submission import WaymoFrameId, make_waymo_boxes
from scene4d.metrics.let import IOU_THRESHOLDS, MIN_RANGE_TOLERANCE_M, RANGE_TOLERANCE, LetDetectionMetric
from scene4d.tracking.annotations import AnnotatedFrame, FrameKey


class WaymoBenchmark:
    """The benchmark on `keyframes`. Boxes are passed by (clip, frame), in the global frame."""

    def __init__(self, reader: Waymo, keyframes: Mapping[FrameKey, AnnotatedFrame]) -> None:
        self.reader = reader
        self.keyframes = keyframes
        labelled_clips = {clip for (clip, _), frame in keyframes.items() if frame.ground_truth is not None}
        synced_boxes = (reader.get_index(clip)["boxes"]["synced_box"] for clip in labelled_clips)
        self.has_synced_boxes = all(np.isfinite(geometry).any() for geometry in synced_boxes)

    def compute_metrics(self, boxes: Mapping[FrameKey, Boxes]) -> dict[str, float]:
        """Return the LET metrics, or none if no keyframe is labelled. No box is left out for its range."""
        metric = LetDetectionMetric()
        for key, frame in self.keyframes.items():
            if frame.ground_truth is not None:
                metric.update(_transform_to_vehicle(boxes[key], frame), self._read_ground_truth(*key))
        return metric.compute()

    def iterate_submission(self, boxes: Mapping[FrameKey, Boxes]) -> Iterator[tuple[WaymoFrameId, Boxes]]:
        """Yield each keyframe's identifier and its boxes in the vehicle frame."""
        for key, frame in self.keyframes.items():
            yield get_frame_id(self.reader, key), _transform_to_vehicle(boxes[key], frame)

    def get_protocol(self) -> dict[str, Any]:
        """Return the entries of the protocol that define the LET metrics."""
        thresholds = ", ".join(f"{name} {threshold}" for name, threshold in IOU_THRESHOLDS.items())
        tolerance = f"{RANGE_TOLERANCE:.0%} of the range, at least {MIN_RANGE_TOLERANCE_M} m"
        truth = "camera-synced boxes with top LiDAR points"
        if not self.has_synced_boxes:
            truth = "LiDAR boxes in view, as the files lack camera-synced ones: not comparable with the leaderboard"
        return {"let_matching": f"IoU {thresholds}; tolerance {tolerance}", "let_truth": truth}

    def _read_ground_truth(self, clip: int, frame: int) -> Boxes:
        if not self.has_synced_boxes:
            boxes = self.reader.boxes(clip, frame)
            assert boxes is not None
            return boxes
        all_rows = self.reader.get_index(clip)["boxes"]
        rows = all_rows[slice(*np.searchsorted(all_rows["frame"], [frame, frame + 1]))]
        camera_names = np.array(["", *CAMERAS])[rows["synced_camera"]]
        rows = rows[np.isin(camera_names, self.reader.camera_names) & (rows["top_point_count"] > 0)]
        return make_waymo_boxes(rows["synced_box"], rows["type"], np.ones(len(rows)))


def find_waymo_reader(source: DrivingSource) -> Waymo | None:
    """Return the reader of `source` if the benchmark applies, which it does not with renamed or merged classes."""
    reader = source.unwrap()
    return reader if isinstance(reader, Waymo) and source.spec.box_classes == tuple(IOU_THRESHOLDS) else None


def get_frame_id(reader: Waymo, key: FrameKey) -> WaymoFrameId:
    """Return the identifier of a frame in Waymo's files."""
    clip, frame = key
    index = reader.get_index(clip)
    return str(index["context_name"][0]), int(index["frames"]["time"][frame])


def _transform_to_vehicle(boxes: Boxes, frame: AnnotatedFrame) -> Boxes:
    """Invert `Boxes.transform` exactly. The inverse pose would not restore the yaw if the vehicle is tilted."""
    global_headings = torch.stack([boxes.yaw.cos(), boxes.yaw.sin()]).double()
    x, y = torch.linalg.solve(frame.global_from_vehicle[:2, :2], global_headings)
    centre = transform_points(frame.global_from_vehicle.inverse(), boxes.centre.double())
    return boxes.replace(centre=centre, yaw=torch.atan2(y, x))
