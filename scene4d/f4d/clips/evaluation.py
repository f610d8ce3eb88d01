"""Metrics of predicted clips, against whatever ground truth their dataset has."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from scene4d.datamodules.driving.mixing import remap_box_labels
from scene4d.datamodules.driving.source import DrivingSource
from scene4d.f4d.clips.clip import PredictedClip
from scene4d.f4d.clips.gaussian_scene import GaussianScene
from scene4d.f4d.dense_benchmarks import DenseBenchmarks
from scene4d.f4d.protocol import make_driving_protocol
from scene4d.f4d.training_data import TrainingData
from scene4d.geometry.boxes import Boxes
from scene4d.io.driving import EGO_CLASS, LabelSpec
from scene4d.io.submission import SubmissionKind
from scene4d.metrics.accumulator import average_metrics
from scene4d.metrics.depth import DepthMetric
from scene4d.metrics.occupancy import OccupancyMetric
from scene4d.metrics.rendering import RenderMetric
from scene4d.metrics.trajectory import trajectory_scores
from scene4d.tracking.annotations import FrameKey
from scene4d.tracking.benchmark import score_predictions

_RENDERED_TIMESTAMP_COUNT = 8  # per clip


class ClipEvaluator:
    """Accumulates the metrics of whole clips, with the metrics, box benchmark and protocol of `scene4d eval`."""

    def __init__(
        self,
        source: DrivingSource,
        model_spec: LabelSpec,
        has_predicted_poses: bool,
        training_data: TrainingData | None = None,
        causal: bool = False,
    ) -> None:
        self.source = source
        self.model_spec = model_spec
        self.has_predicted_poses = has_predicted_poses
        self.training_data = training_data or TrainingData()
        self.causal = causal
        self._dense_benchmarks = DenseBenchmarks(source)
        self._depth_metric = DepthMetric()
        self._render_metric = RenderMetric()
        self._occupancy_metric = OccupancyMetric(model_spec.occupancy_classes, model_spec.grid)
        self._trajectory_metrics: list[dict[str, float]] = []
        self._vehicle_boxes: dict[SubmissionKind, dict[FrameKey, Boxes]] = {"detection": {}, "tracking": {}}
        self._clip_indices: list[int] = []
        self._timestamp_count = 0
        self._keyframe_count = 0
        self._window_count = 0

    def update(self, clip: PredictedClip, clip_index: int, scene: GaussianScene | None) -> None:
        """Add the prediction for the source's clip `clip_index`. With its `scene`, renders are scored too."""
        is_keyframe = self.source.clips[clip_index].is_keyframe[clip.timeline.frames.numpy()]
        self._clip_indices.append(clip_index)
        self._timestamp_count += len(clip)
        self._keyframe_count += int(is_keyframe.sum())
        self._window_count += len(clip.windows)
        for window in clip.windows:
            if "sums.depth" in window.names:
                self._depth_metric.add(clip_index, window.read("sums.depth").numpy())
            if "sums.confusion" in window.names:
                self._occupancy_metric.add("confusion", window.read("sums.confusion").numpy())
        self._update_dense_benchmarks(clip, clip_index)
        if self.has_predicted_poses and (reference_poses := clip.read_reference_poses()) is not None:
            self._trajectory_metrics.append(trajectory_scores(clip.timeline.world_from_camera, reference_poses))
        if clip.has_output("boxes") and set(self.model_spec.box_classes) & set(self.source.spec.box_classes):
            for index in np.flatnonzero(is_keyframe).tolist():
                key = clip_index, int(clip.timeline.frames[index])
                self._vehicle_boxes["detection"][key] = self._remap_labels(clip.read_detections(index))
                self._vehicle_boxes["tracking"][key] = self._remap_labels(clip.compute_vehicle_frame_tracks(index))
        if scene is not None and len(scene.source_indices) > 1:
            self._update_render_metric(clip, scene)

    def compute(self, output_directory: Path) -> tuple[dict[str, float], dict[str, Any]]:
        """Return the metrics and protocol, and write the keyframes' boxes as submissions in `output_directory`."""
        metrics = self._depth_metric.compute() | self._occupancy_metric.compute() | self._render_metric.compute()
        metrics |= average_metrics(self._trajectory_metrics)
        metrics["clips/count"] = len(self._clip_indices)
        metrics["clips/timestamps"] = self._timestamp_count
        metrics["clips/windows"] = self._window_count
        protocol = make_driving_protocol(
            self.source,
            sample_count=self._timestamp_count,
            clip_indices=self._clip_indices,
            uses_future_frames=not self.causal,
            training_data=self.training_data,
            keyframe_count=self._keyframe_count,
        )
        official_metrics, official_protocol = self._dense_benchmarks.compute()
        metrics |= official_metrics
        protocol |= official_protocol
        if self._occupancy_metric.state:
            protocol["occupancy_classes"] = list(self.source.spec.occupancy_classes)
        if self._render_metric.state:
            protocol["renders"] = "timestamps that the model saw, from the Gaussians of other timestamps"
        for kind, boxes in self._vehicle_boxes.items():
            if boxes:
                box_metrics, box_protocol = score_predictions(boxes, self.source, output_directory, kind)
                metrics |= box_metrics
                protocol |= box_protocol
        return metrics, protocol

    def _remap_labels(self, boxes: Boxes) -> Boxes:
        return remap_box_labels(boxes, self.model_spec, self.source.spec)

    def _update_dense_benchmarks(self, clip: PredictedClip, clip_index: int) -> None:
        """A window has sums only for the labels that it was scored on, so `score=false` reads none here either."""
        stored_names = {name for window in clip.windows for name in window.names}

        def read_depth(index: int) -> torch.Tensor:
            return clip.read_depth_maps(index).depth[0]

        for index, frame in enumerate(clip.timeline.frames.tolist()):
            if "sums.depth" in stored_names:
                self._dense_benchmarks.add_depth(clip_index, frame, partial(read_depth, index), clip.camera)
            if "sums.confusion" in stored_names:
                self._dense_benchmarks.add_occupancy(clip_index, frame, partial(clip.read_occupancy, index))

    def _update_render_metric(self, clip: PredictedClip, scene: GaussianScene) -> None:
        positions = torch.linspace(0, len(clip) - 1, _RENDERED_TIMESTAMP_COUNT + 2)[1:-1]
        for index in positions.round().long().unique().tolist():
            recorded = clip.read_images(index).to(scene.device) / 255
            rendered = scene.render_leave_one_out(index)
            valid_mask = None
            if self.source.protocol.get("image_fit") == "pad":  # the padding is stored as the ego class
                valid_mask = (clip.read_depth_maps(index).semantics[0] != EGO_CLASS).to(scene.device)
            self._render_metric.update(rendered.movedim(-1, 1), recorded.movedim(-1, 1), valid=valid_mask)
