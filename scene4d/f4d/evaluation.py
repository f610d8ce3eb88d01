"""Accumulating the metrics of every task over validation windows."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from scene4d.datamodules.driving.mixing import remap_box_labels
from scene4d.datamodules.driving.source import DrivingSource
from scene4d.f4d.actors import assign_points_to_boxes
from scene4d.f4d.dense_benchmarks import DenseBenchmarks
from scene4d.f4d.heads.gaussians import downsample_colours
from scene4d.f4d.model import Foundation4D
from scene4d.f4d.prediction import PoseSource, Prediction
from scene4d.f4d.protocol import make_driving_protocol
from scene4d.f4d.rendering import render_held_out
from scene4d.f4d.training_data import TrainingData
from scene4d.geometry.grids import VoxelGrid
from scene4d.geometry.se3_torch import compose_poses, invert_pose, transform_points
from scene4d.io.driving import IGNORE_LABEL, IMAGE_CLASSES, DrivingSample, LabelSpec
from scene4d.metrics.accumulator import Metric, average_metrics
from scene4d.metrics.depth import DepthMetric
from scene4d.metrics.occupancy import OccupancyMetric
from scene4d.metrics.rendering import LpipsNet, RenderMetric
from scene4d.metrics.trajectory import RigMetric, TrajectoryMetric
from scene4d.tracking.benchmark import score_predictions
from scene4d.utils.errors import UserError, make_unknown_choice_error

_MIN_DYNAMIC_SPEED = 0.5  # metres per second; the pixels of a faster object are dynamic
_POSE_SOURCES = ("predicted", "reference")


@dataclass(frozen=True)
class EvaluationConfig:
    """How validation windows are predicted and scored.

    Attributes:
        poses: Which poses place the cameras for rendering.
        tracks: Which tracks move the actors for rendering.
        rig: Whether the known calibration or the rig head places the cameras on the vehicle.
        lpips: The network of the LPIPS metric, or None to omit it.
        submission_directory: Where to write `detections.json`, if anywhere.
        skip_unreadable: Whether `validate` and `test` skip a window with an unreadable file, as `fit` does. The
            protocol names the file.
        causal: Whether each timestamp is predicted from itself and earlier ones only.
    """

    poses: PoseSource = "predicted"
    tracks: PoseSource = "predicted"
    rig: PoseSource = "reference"
    lpips: LpipsNet | None = None
    submission_directory: Path | None = None
    skip_unreadable: bool = False
    causal: bool = False

    def __post_init__(self) -> None:
        for name in ("poses", "tracks", "rig"):
            if getattr(self, name) not in _POSE_SOURCES:
                raise make_unknown_choice_error(f"choice of {name}", getattr(self, name), _POSE_SOURCES)


@dataclass
class ValidationOutput:
    """A window and its prediction, both without the batch dimension. Boxes have the dataset's classes."""

    window: DrivingSample
    prediction: Prediction
    renders: Float[Tensor, "v c h w 3"] | None = None  # at the held-out timestamps
    grid: VoxelGrid | None = None  # of the occupancy


class _GatheredValues(Metric):
    """Values by key, which are gathered from all ranks and have no metric of their own."""

    def compute(self) -> dict[str, float]:
        return {}


class Evaluator:
    """Accumulates the metrics of one pass over the validation windows of `source`."""

    def __init__(
        self,
        source: DrivingSource,
        config: EvaluationConfig = EvaluationConfig(),
        training_data: TrainingData | None = None,
    ) -> None:
        self.source = source
        self.config = config
        self.training_data = training_data or TrainingData()
        self.protocol: dict[str, Any] = {}  # set by `compute_metrics`
        self._depth = DepthMetric()
        self._trajectory = TrajectoryMetric()
        self._rig = RigMetric()
        self._semantics = OccupancyMetric(IMAGE_CLASSES)
        self._occupancy = OccupancyMetric(source.spec.occupancy_classes, source.spec.grid)
        self._dense_benchmarks = DenseBenchmarks(source)
        self._renders_by_suffix = {suffix: RenderMetric(config.lpips) for suffix in ("", "/inside", "/after")}
        self._boxes = _GatheredValues()  # by clip and frame
        self._saw_future_frames = _GatheredValues()  # by clip and frame, for every scored keyframe
        self._extra_head_metrics = _GatheredValues()  # by clip and first frame
        self._read_errors = _GatheredValues()

    def evaluate_batch(self, model: Foundation4D, batch: DrivingSample) -> ValidationOutput:
        """Run `model` on a batch of one window, and accumulate its metrics."""
        output = self._predict_window(model, batch)
        self.add_output(output)
        scored = output.window.scored
        if output.prediction.extra and scored is not None and scored.any():
            self._extra_head_metrics.state[int(batch.clip), int(batch.frames[0, 0])] = {
                f"{head_name}/{metric_name}": float(value)
                for head_name, head_output in output.prediction.extra.items()
                for metric_name, value in model.extra_heads[head_name].scores(head_output[None].float(), batch).items()
            }
        return output

    def predict(self, model: Foundation4D, batch: DrivingSample, tasks: list[str]) -> tuple[DrivingSample, Prediction]:
        """Return the timestamps of `batch` that are predicted, and their batched prediction."""
        return batch, model(batch, tasks=tasks, poses=self.config.poses, rig=self.config.rig)

    def add_output(self, output: ValidationOutput) -> None:
        """Accumulate the metrics of the timestamps that `output.window.scored` marks."""
        window = output.window
        prediction = output.prediction
        assert window.scored is not None
        scored_indices = window.scored.nonzero()[:, 0].tolist()
        if not scored_indices:
            return
        clip = int(window.clip)
        frames = window.frames.tolist()
        for index in scored_indices:
            self._saw_future_frames.state[clip, frames[index]] = index < len(frames) - 1 and not self.config.causal
        if dense := prediction.dense:
            if window.depth is not None:
                self._depth.update(clip, dense.depth[scored_indices], window.depth[scored_indices])
                for index in scored_indices:
                    get_depth = partial(dense.depth.select, 0, index)
                    self._dense_benchmarks.add_depth(clip, frames[index], get_depth, window.dense_camera)
            if window.semantics is not None and dense.semantics is not None:
                # The occupancy metric reserves label 0 for free space.
                labels = window.semantics[scored_indices]
                self._semantics.update(
                    dense.semantics[scored_indices] + 1, labels.where(labels == IGNORE_LABEL, labels + 1)
                )
        if prediction.pose_estimates and prediction.world_from_camera is not None:
            self._rig.update(clip, prediction.pose_estimates.reference_from_camera[-1], window.vehicle_from_camera)
            if self.config.poses == "predicted" and window.world_from_camera is not None:
                self._trajectory.update(clip, frames, prediction.world_from_camera, window.world_from_camera)
        if prediction.boxes:
            self._boxes.state |= {(clip, frames[index]): prediction.boxes[index].to("cpu") for index in scored_indices}
        if prediction.occupancy and prediction.occupancy.labels is not None and window.occupancy is not None:
            self._occupancy.update(prediction.occupancy.labels[scored_indices], window.occupancy[scored_indices])
            for index in scored_indices:
                get_labels = partial(prediction.occupancy.labels.select, 0, index)
                self._dense_benchmarks.add_occupancy(clip, frames[index], get_labels)
        if output.renders is not None:
            self._add_renders(window, output.renders)

    def add_read_error(self, message: str) -> None:
        """Record that a window was skipped, for the protocol."""
        self._read_errors.state[message] = True

    def compute_metrics(self) -> dict[str, float]:
        """Return the metrics of the windows of all ranks, and set `protocol`. Every rank must call it."""
        metrics = average_metrics(self._extra_head_metrics.gathered().state.values())
        for metric in (self._depth, self._trajectory, self._rig, self._occupancy):
            metrics |= metric.gathered().compute()
        if semantic_metrics := self._semantics.gathered().compute():
            metrics["semantics/miou"] = semantic_metrics["occupancy/miou_present"]
        for suffix, render_metric in self._renders_by_suffix.items():
            metrics |= {name + suffix: value for name, value in render_metric.gathered().compute().items()}
        official_metrics, official_protocol = self._dense_benchmarks.compute(gather=True)
        metrics |= official_metrics
        self.protocol = self._make_protocol() | official_protocol
        if boxes := self._boxes.gathered().state:
            box_metrics, box_protocol = score_predictions(
                dict(sorted(boxes.items())), self.source, self.config.submission_directory
            )
            metrics |= box_metrics
            self.protocol |= box_protocol
        if "occupancy/iou" in metrics:
            self.protocol["occupancy_classes"] = list(self.source.spec.occupancy_classes)
        return metrics

    def _predict_window(self, model: Foundation4D, batch: DrivingSample) -> ValidationOutput:
        batch, batch_prediction = self.predict(model, batch, select_scorable_tasks(model, self.source.spec))
        prediction = batch_prediction[0]
        window = batch[0]
        if prediction.boxes is not None:
            prediction.boxes = remap_box_labels(prediction.boxes, model.spec, self.source.spec)
        if prediction.gaussians is None or window.held_out is None:
            return ValidationOutput(window, prediction, grid=model.spec.grid)
        views = render_held_out(prediction, window, self.config.tracks)
        return ValidationOutput(window, prediction, torch.stack([view.colour for view in views]), model.spec.grid)

    def _add_renders(self, window: DrivingSample, renders: Float[Tensor, "v c h w 3"]) -> None:
        held_out = window.held_out
        assert held_out is not None
        target_colours = downsample_colours(held_out.images)
        dynamic_masks = find_dynamic_pixels(held_out)
        scene_masks = held_out.find_scene_pixels()
        for index, label_time in enumerate(held_out.label_times):
            rendered = renders[index].movedim(-1, 1)
            target = target_colours[index].movedim(-1, 1)
            dynamic_mask = None if dynamic_masks is None else dynamic_masks[index]
            valid_mask = None if scene_masks is None else scene_masks[index]
            suffix = "/inside" if label_time < window.label_times[-1] else "/after"
            self._renders_by_suffix[""].update(rendered, target, dynamic_mask, valid_mask)
            self._renders_by_suffix[suffix].update(rendered, target, None, valid_mask)

    def _make_protocol(self) -> dict[str, Any]:
        saw_future_frames = self._saw_future_frames.gathered().state
        read_errors = sorted(self._read_errors.gathered().state)
        if read_errors and not saw_future_frames:
            raise UserError(f"No validation window could be read. The first error: {read_errors[0]}")
        protocol = make_driving_protocol(
            self.source,
            sample_count=len(saw_future_frames),
            clip_indices={clip for clip, _ in saw_future_frames},
            uses_future_frames=any(saw_future_frames.values()),
            training_data=self.training_data,
            keyframe_count=len(saw_future_frames),
        )
        protocol |= {"poses": self.config.poses, "tracks": self.config.tracks, "rig": self.config.rig}
        return protocol | ({"unreadable": read_errors} if read_errors else {})


def select_scorable_tasks(model: Foundation4D, dataset_spec: LabelSpec) -> list[str]:
    """Return the model's tasks, without those whose labels the dataset lacks or defines differently."""
    spec = model.spec
    has_matching_labels = {
        "det": bool(set(spec.box_classes) & set(dataset_spec.box_classes)),
        "occ": spec.grid == dataset_spec.grid and spec.occupancy_classes == dataset_spec.occupancy_classes,
    }
    return [task for task in model.tasks if has_matching_labels.get(task, True)]


def find_dynamic_pixels(views: DrivingSample) -> Bool[Tensor, "v c h w"] | None:
    """Find the pixels whose ground-truth depth lies in a moving box. Return None without those labels or poses."""
    if views.boxes is None or views.depth is None:
        return None
    if views.world_from_camera is None or views.world_from_vehicle is None:
        return None
    vehicle_from_camera = compose_poses(invert_pose(views.world_from_vehicle)[:, None], views.world_from_camera)
    camera_points = views.dense_camera.compute_rays() * views.depth[..., None]
    vehicle_points = transform_points(vehicle_from_camera[:, :, None, None], camera_points)
    is_moving = views.boxes.velocity.norm(dim=-1) > _MIN_DYNAMIC_SPEED
    moving_boxes = views.boxes.replace(label=views.boxes.label.where(is_moving, -1))
    box_indices = assign_points_to_boxes(vehicle_points.flatten(2, 3), moving_boxes[:, None])
    return (box_indices >= 0).view_as(views.depth) & (views.depth > 0)
