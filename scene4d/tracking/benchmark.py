"""Evaluation of detections and tracks by a dataset's own rules, and their submission files."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from scene4d.datamodules.driving.nuscenes.source import NuScenes
from scene4d.datamodules.driving.source import DrivingSource
from scene4d.geometry.boxes import Boxes
from scene4d.geometry.se3_torch import invert_pose, transform_points
from scene4d.io.submission import CAMERA_ONLY_META, Submission, SubmissionKind, write_submission
from scene4d.io.waymo_submission import OBJECTS_FILE_NAME, read_waymo_objects, write_waymo_objects
from scene4d.metrics.amota import MATCH_DISTANCE_M, AmotaMetric
from scene4d.metrics.detection import DISTANCE_THRESHOLDS_M, RANGE_EDGES_M, DetectionMetric
from scene4d.metrics.tracking import ZERO_SIMILARITY_DISTANCE_M, TrackingMetric
from scene4d.tracking.annotations import AnnotatedFrame, FrameKey, map_tokens_to_keyframes, read_annotated_frames
from scene4d.tracking.tracker import MultiObjectTracker
from scene4d.tracking.waymo_benchmark import WaymoBenchmark, find_waymo_reader, get_frame_id
from scene4d.utils.errors import UserError

BoxesByFrame = Mapping[FrameKey, Boxes]

MAX_BOXES_PER_FRAME = 500
SUBMISSION_FILE_NAMES: dict[SubmissionKind, str] = {"detection": "detections.json", "tracking": "tracks.json"}
_NUSCENES_DEFAULT_RANGE_M = 50
_NUSCENES_RANGES_M = {"pedestrian": 40, "motorcycle": 40, "bicycle": 40, "traffic_cone": 30, "barrier": 30}
_NUSCENES_UNTRACKED_CLASSES = ("construction_vehicle", "traffic_cone", "barrier")
_TRACK_ID_STRIDE = 10**7  # per clip, so that the ids in a submission are unique


class BoxBenchmark:
    """The keyframes among `keys`. Boxes are passed by (clip, frame), in the global frame unless stated otherwise."""

    def __init__(
        self, source: DrivingSource, keys: Iterable[FrameKey], range_edges: Sequence[float] = RANGE_EDGES_M
    ) -> None:
        self.spec = source.spec
        self.keyframes = read_annotated_frames(source, keys)
        self.range_edges = range_edges
        self.is_nuscenes = isinstance(source.unwrap(), NuScenes)
        waymo_reader = find_waymo_reader(source)
        self.waymo = None if waymo_reader is None else WaymoBenchmark(waymo_reader, self.keyframes)
        self.split_keyframe_count = sum(int(clip.is_keyframe.sum()) for clip in source.clips)
        names = self.spec.box_classes
        untracked_names = _NUSCENES_UNTRACKED_CLASSES if self.is_nuscenes else ()
        self._class_ranges = torch.tensor([_NUSCENES_RANGES_M.get(name, _NUSCENES_DEFAULT_RANGE_M) for name in names])
        self._is_cycle_class = torch.tensor([name in ("bicycle", "motorcycle") for name in names])
        self._is_tracked_class = torch.tensor([name not in untracked_names for name in names])

    def transform_to_global(self, vehicle_boxes: BoxesByFrame) -> dict[FrameKey, Boxes]:
        """Convert vehicle-frame predictions to what a submission holds: the 500 best finite boxes of each keyframe."""
        global_boxes = {}
        for key, frame in self.keyframes.items():
            boxes = vehicle_boxes[key].to("cpu")
            is_finite = (boxes.centre.sum(-1) + boxes.size.log().sum(-1) + boxes.yaw + boxes.score).isfinite()
            boxes = _select_top_boxes(boxes[boxes.valid & is_finite])
            boxes = boxes.replace(velocity=boxes.velocity.nan_to_num(0.0))
            global_boxes[key] = boxes.transform(frame.global_from_vehicle)
        return global_boxes

    def track_detections(self, detections: BoxesByFrame, tracker: MultiObjectTracker) -> dict[FrameKey, Boxes]:
        """Track each clip along the dataset's poses."""
        tracks: dict[FrameKey, Boxes] = {}
        for keys in self.group_keys_by_clip().values():
            frames = [self.keyframes[key] for key in keys]
            times = [(frame.time_us - frames[0].time_us) / 1e6 for frame in frames]
            vehicle_positions = torch.stack([frame.global_from_vehicle[:3, 3] for frame in frames])
            boxes = [self._select_tracked_classes(detections[key]) for key in keys]
            tracks |= zip(keys, map(_select_top_boxes, tracker(times, boxes, vehicle_positions)), strict=True)
        return tracks

    def group_keys_by_clip(self) -> dict[int, list[FrameKey]]:
        """Return the keys of the keyframes by clip index, in time order."""
        return {clip: list(keys) for clip, keys in itertools.groupby(self.keyframes, lambda key: key[0])}

    def validate_box_counts(self, boxes: BoxesByFrame) -> None:
        """Refuse more boxes in a sample than the nuScenes benchmark allows, since they would raise its metrics."""
        for key, frame in self.keyframes.items():
            if self.is_nuscenes and (box_count := len(boxes[key].label)) > MAX_BOXES_PER_FRAME:
                raise UserError(
                    f"Sample {frame.token} has {box_count} boxes, but the nuScenes benchmark allows "
                    f"{MAX_BOXES_PER_FRAME}. Keep those with the highest scores."
                )

    def compute_metrics(self, kind: SubmissionKind, boxes: BoxesByFrame) -> dict[str, float]:
        """Return the detection or tracking metrics, or none if no keyframe is labelled."""
        detection = DetectionMetric(self.spec.box_classes, bool(self.spec.attributes), self.range_edges)
        hota = TrackingMetric(self.spec.box_classes)
        amota = AmotaMetric(self.spec.box_classes)
        for key, frame in self.keyframes.items():
            if frame.ground_truth is None:
                continue
            pair = [self._filter_for_scoring(kind, items, frame) for items in (boxes[key], frame.ground_truth)]
            if kind == "tracking":
                hota.update(key, *pair)
                amota.update((key[0], frame.time_us), *pair)
            else:
                position = frame.global_from_vehicle[:3, 3]
                detection.update(key, *(items.replace(centre=items.centre - position) for items in pair))
        let_metrics = self.waymo.compute_metrics(boxes) if self.waymo and kind == "detection" else {}
        return detection.compute() | let_metrics | hota.compute() | amota.compute()

    def write_submission(
        self, path: Path, kind: SubmissionKind, boxes: BoxesByFrame, meta: Mapping[str, Any] = CAMERA_ONLY_META
    ) -> None:
        """Write the `boxes` of every keyframe under its sample token."""

        def prepare_boxes(key: FrameKey) -> Boxes:
            frame_boxes = self._select_tracked_classes(boxes[key]) if kind == "tracking" else boxes[key]
            return frame_boxes.replace(track=frame_boxes.track + key[0] * _TRACK_ID_STRIDE)

        samples = ((frame.token, prepare_boxes(key)) for key, frame in self.keyframes.items())
        write_submission(path, kind, samples, self.spec, meta)

    def get_protocol(self, kind: SubmissionKind) -> dict[str, Any]:
        """Return the entries of `metrics.json`'s protocol that define the metrics of `kind`."""
        if self.is_nuscenes:
            box_filter = "nuScenes: class ranges, bicycle racks, true boxes without points"
        else:
            box_filter = f"centres within {self.spec.box_range} of the vehicle frame"
        keyframe_count = len(self.keyframes)
        protocol: dict[str, Any] = {"box_keyframes": keyframe_count, "box_filter": box_filter}
        if keyframe_count < self.split_keyframe_count:
            protocol["box_subset"] = f"{keyframe_count} of {self.split_keyframe_count} keyframes: not the split's score"
        if kind == "detection":
            protocol["box_classes"] = list(self.spec.box_classes)
            protocol["match_distances_m"] = list(DISTANCE_THRESHOLDS_M)
            protocol |= self.waymo.get_protocol() if self.waymo else {}
        else:
            protocol["track_classes"] = list(itertools.compress(self.spec.box_classes, self._is_tracked_class))
            protocol["hota_similarity"] = f"1 - centre distance / {ZERO_SIMILARITY_DISTANCE_M:g} m"
            protocol["amota_matching"] = f"centres within {MATCH_DISTANCE_M:g} m; gaps in tracks are interpolated"
        return protocol

    def _select_tracked_classes(self, boxes: Boxes) -> Boxes:
        return boxes[self._is_tracked_class[boxes.label].nonzero()[:, 0]]

    def _filter_for_scoring(self, kind: SubmissionKind, boxes: Boxes, frame: AnnotatedFrame) -> Boxes:
        """Return `boxes` with those that are not scored marked as padding."""
        if kind == "tracking":
            boxes = self._select_tracked_classes(boxes)
        if self.is_nuscenes:
            offset = boxes.centre - frame.global_from_vehicle[:3, 3]
            is_scored = offset[:, :2].norm(dim=-1) < self._class_ranges[boxes.label]
            if frame.rack_from_global is not None:
                rack_coordinates = transform_points(frame.rack_from_global[:, None], boxes.centre)
                is_in_rack = (rack_coordinates.abs() <= 1).all(-1).any(0)
                is_scored &= ~(is_in_rack & self._is_cycle_class[boxes.label])
        else:
            vehicle_centres = transform_points(invert_pose(frame.global_from_vehicle), boxes.centre)
            minimum, maximum = vehicle_centres.new_tensor(self.spec.box_range).view(2, 3)
            is_scored = ((vehicle_centres >= minimum) & (vehicle_centres <= maximum)).all(-1)
        return boxes.replace(label=boxes.label.where(is_scored, -1))


def read_waymo_submission(path: Path, source: DrivingSource, subset: bool = False) -> Submission:
    """Read a Waymo `Objects` file. It cannot list a frame without boxes, so all count as listed, unless `subset`."""
    reader = find_waymo_reader(source)
    if reader is None:
        raise UserError(f"{path} is taken as a Waymo Objects file, which needs data=waymo with its own three classes.")
    vehicle_boxes = read_waymo_objects(path)
    boxes = {}
    for token, key in map_tokens_to_keyframes(source).items():
        frame_id = get_frame_id(reader, key)
        if frame_id in vehicle_boxes or not subset:
            global_from_vehicle = reader.frame(*key).global_from_vehicle
            assert global_from_vehicle is not None
            boxes[token] = vehicle_boxes.pop(frame_id, Boxes.empty()).transform(global_from_vehicle)
    boxes |= {f"{context_name} at {time_us}": items for (context_name, time_us), items in vehicle_boxes.items()}
    return Submission("detection", boxes, CAMERA_ONLY_META)


def match_submission(
    submission: Submission, source: DrivingSource, subset: bool = False, range_edges: Sequence[float] = RANGE_EDGES_M
) -> tuple[BoxBenchmark, dict[FrameKey, Boxes]]:
    """Return the benchmark over the samples of `submission`, and its boxes by frame.

    Raises:
        UserError: The samples are not exactly those of the split, unless `subset` is set.
    """
    keys_by_token = map_tokens_to_keyframes(source)
    boxes = {keys_by_token[token]: items for token, items in submission.boxes.items() if token in keys_by_token}
    missing_tokens = sorted(keys_by_token.keys() - submission.boxes.keys())
    unknown_tokens = sorted(submission.boxes.keys() - keys_by_token.keys())
    if not boxes:
        raise UserError(
            f"None of the file's {len(unknown_tokens)} samples is in this split. Check data.split and data.root."
        )
    if (missing_tokens or unknown_tokens) and not subset:
        raise UserError(
            f"The file lacks {len(missing_tokens)} of the split's {len(keys_by_token)} samples and has "
            f"{len(unknown_tokens)} others, such as {(missing_tokens or unknown_tokens)[0]}. "
            "List a sample without boxes as [], or set subset=true to use the shared ones."
        )
    return BoxBenchmark(source, boxes, range_edges), boxes


def score_predictions(
    vehicle_boxes: BoxesByFrame,
    source: DrivingSource,
    output_directory: Path | None = None,
    kind: SubmissionKind = "detection",
) -> tuple[dict[str, float], dict[str, Any]]:
    """Return the metrics and protocol of predicted boxes, each in the vehicle frame of its own timestamp.

    With an `output_directory`, also write `detections.json` or `tracks.json` there, placed by the dataset's poses.
    Detections on Waymo are also written as `detections.bin`.
    """
    benchmark = BoxBenchmark(source, vehicle_boxes)
    global_boxes = benchmark.transform_to_global(vehicle_boxes)
    if output_directory is not None:
        benchmark.write_submission(output_directory / SUBMISSION_FILE_NAMES[kind], kind, global_boxes)
        if benchmark.waymo and kind == "detection":
            write_waymo_objects(output_directory / OBJECTS_FILE_NAME, benchmark.waymo.iterate_submission(global_boxes))
    return benchmark.compute_metrics(kind, global_boxes), benchmark.get_protocol(kind)


def _select_top_boxes(boxes: Boxes) -> Boxes:
    if len(boxes.score) <= MAX_BOXES_PER_FRAME:
        return boxes
    return boxes[boxes.score.topk(MAX_BOXES_PER_FRAME).indices]
