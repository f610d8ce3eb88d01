"""FreeOcc as a LightningModule. It has nothing to train: each step maps and scores one scene of a benchmark."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from pytorch_lightning import LightningModule

from scene4d.datamodules.indoor.benchmarks import Frames, Truth
from scene4d.datamodules.indoor.datamodule import BenchmarkScene
from scene4d.freeocc.evaluation import (
    ALIGNMENT_DESCRIPTIONS,
    MAIN_RULE,
    SceneResult,
    compute_benchmark_metrics,
    compute_tracking_metrics,
    count_occupancy_confusion,
    describe_semantics,
    fit_reference_alignment,
    validate_scored_classes,
)
from scene4d.freeocc.mapper import Mapper
from scene4d.freeocc.mapping.gaussians import AnchoredGaussians
from scene4d.freeocc.mapping_loop import add_frames
from scene4d.freeocc.projection.projector import project, project_gaussians
from scene4d.freeocc.projection.rules import Rule, Widened
from scene4d.freeocc.slam.system import KeyframeSlam
from scene4d.io.occupancy import Occupancy
from scene4d.io.ply import read_ply
from scene4d.io.trajectory import find_nearest_times, read_trajectory
from scene4d.utils.errors import UserError, make_unknown_choice_error

logger = logging.getLogger(__name__)

_TIME_TOLERANCE = 0.02  # between a saved pose and its frame; seconds, or frames without a clock

MapperFactory = Callable[[BenchmarkScene, torch.device], Mapper]


class SceneOutput:
    """What a step returns for a scene that it mapped. It is no dataclass, which Lightning would copy field by field.

    Attributes:
        occupancy: By the main rule, on the grid of the ground truth.
        reference_poses: [n, 4, 4] `world_from_camera`.
    """

    def __init__(
        self, name: str, result: SceneResult, occupancy: Occupancy, ground_truth: Truth, reference_poses: np.ndarray
    ) -> None:
        self.name = name
        self.result = result
        self.occupancy = occupancy
        self.ground_truth = ground_truth
        self.reference_poses = reference_poses


class FreeOccModule(LightningModule):
    """Runs on an `IndoorDataModule` with `Trainer.test`, `validate` or `predict`, on any number of ranks.

    A scene that cannot be read or mapped is counted as failed. The metrics of all ranks' scenes are logged at the end.

    Args:
        build_mapper: Returns a new mapper for a scene and a device. By default: keyframe SLAM, without semantics.
        rules: Projection rules by the suffix of their metrics' names. The main rule has the suffix "".
        scored_classes: The classes in mIoU; by default all.
        top_k: Also report mIoU over this many classes, ranked by frequency and by IoU.
        alignment: A key of `ALIGNMENT_DESCRIPTIONS`.
        saved_directory: If set, nothing is mapped: `<scene>/gaussians.ply` and `trajectory.txt` in it are scored.
        completed_results: The scenes that an interrupted run has already scored. They are not mapped again.

    Attributes:
        scene_results: Every rank's results by scene, once the epoch has ended.
        metrics: The pooled metrics at full precision, once the epoch has ended; empty if every scene failed.
    """

    def __init__(
        self,
        build_mapper: MapperFactory | None = None,
        rules: Mapping[str, Rule] | None = None,
        scored_classes: Sequence[str] | None = None,
        top_k: Sequence[int] = (),
        alignment: str = "poses",
        saved_directory: Path | None = None,
        completed_results: Mapping[str, SceneResult] | None = None,
    ) -> None:
        super().__init__()
        if alignment not in ALIGNMENT_DESCRIPTIONS:
            raise make_unknown_choice_error("alignment", alignment, ALIGNMENT_DESCRIPTIONS)
        self.build_mapper = build_mapper or _build_default_mapper
        self.rules: dict[str, Rule] = {MAIN_RULE: Widened(), **(rules or {})}
        self.scored_classes = scored_classes
        self.top_k = top_k
        self.alignment = alignment
        self.saved_directory = saved_directory
        self.completed_results = dict(completed_results or {})
        self.scene_results: dict[str, SceneResult] = {}
        self.metrics: dict[str, float] = {}

    def on_test_epoch_start(self) -> None:
        self.scene_results = {}

    def test_step(self, scene: BenchmarkScene, batch_idx: int = 0) -> Any:
        """Return a `SceneOutput`, or None if the scene failed or needed no mapping."""
        if scene.name is None:
            return None
        validate_scored_classes(self.scored_classes, scene.classes)
        if scene.name in self.completed_results:
            self.scene_results[scene.name] = self.completed_results[scene.name]
            return None
        result = SceneResult(scene.classes)
        self.scene_results[scene.name] = result
        try:
            # The mapper optimises its Gaussians, which is impossible with tensors made in inference mode.
            with torch.inference_mode(False), torch.no_grad():
                return self._evaluate_scene(scene, result)
        except UserError as error:
            logger.warning("%s failed: %s", scene.name, error)
            result.failure = str(error)
            return None

    def on_test_epoch_end(self) -> None:
        rank_results: list[Any] = [self.scene_results]
        if dist.is_available() and dist.is_initialized():
            rank_results *= dist.get_world_size()
            dist.all_gather_object(rank_results, self.scene_results)
        self.scene_results = dict(sorted(item for results in rank_results for item in results.items()))
        self.metrics = compute_benchmark_metrics(self.scene_results, self.scored_classes, self.top_k)
        # Every rank holds the same values. Reducing by the maximum leaves them exact.
        for name, value in sorted(self.metrics.items()):
            self.log(
                name, torch.tensor(value, dtype=torch.float64, device=self.device), sync_dist=True, reduce_fx="max"
            )

    def on_validation_epoch_start(self) -> None:
        self.on_test_epoch_start()

    def validation_step(self, scene: BenchmarkScene, batch_idx: int = 0) -> Any:
        return self.test_step(scene, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self.on_test_epoch_end()

    def predict_step(self, scene: BenchmarkScene, batch_idx: int = 0) -> Any:
        """Return a `SceneOutput`, as `test_step` does."""
        return self.test_step(scene, batch_idx)

    def _evaluate_scene(self, scene: BenchmarkScene, result: SceneResult) -> SceneOutput:
        """Fill in `result`. If this raises, it holds the counts of an empty map."""
        ground_truth = scene.read_ground_truth()

        def count_confusion(occupancy: Occupancy | None) -> np.ndarray:
            return count_occupancy_confusion(occupancy, ground_truth, scene.classes).state["confusion"]

        result.confusions = {MAIN_RULE: count_confusion(None)}
        frames = scene.open_frames()
        if self.saved_directory is None:
            project_by_rule = self._map_scene(scene, frames, ground_truth, result)
        else:
            project_by_rule = self._load_scene(self.saved_directory / str(scene.name), frames, ground_truth, result)
        project_once = cache(project_by_rule)  # the main rule may also have a suffix
        result.confusions = {suffix: count_confusion(project_once(rule)) for suffix, rule in self.rules.items()}
        iou = compute_benchmark_metrics({str(scene.name): result})["occupancy/iou"]
        logger.info("%s: IoU %.3f in %d frames.", scene.name, iou, len(frames))
        reference_poses = np.array(list(frames.poses.values()))
        return SceneOutput(str(scene.name), result, project_once(self.rules[MAIN_RULE]), ground_truth, reference_poses)

    def _map_scene(
        self, scene: BenchmarkScene, frames: Frames, ground_truth: Truth, result: SceneResult
    ) -> Callable[[Rule], Occupancy]:
        with self.build_mapper(scene, self.device) as mapper:
            start_time = time.perf_counter()
            add_frames(mapper, frames, len(frames), str(scene.name))
            mapper.finish()
            frame_rate = len(frames) / (time.perf_counter() - start_time)
        scene_map = mapper.map
        reference_poses = frames.poses
        keyframe_poses = {keyframe.index: keyframe.world_from_camera for keyframe in scene_map.keyframes}
        alignment = fit_reference_alignment(keyframe_poses, reference_poses, self.alignment, scene_map.metric)
        aligned_map = scene_map.transform(alignment)
        result.metrics = compute_tracking_metrics(mapper.trajectory(), reference_poses, len(frames))
        result.metrics["speed/frames_per_s"] = frame_rate
        result.has_labels = scene_map.language is not None
        result.protocol = {"slam": mapper.slam.protocol.get("slam"), **describe_semantics(mapper.semantics)}
        if check_report := getattr(frames, "check_report", None):
            result.protocol["depth scale"] = check_report.depth_scale
            logger.info("%s: %s", scene.name, check_report.format_summary())
        class_names = scene.classes if result.has_labels else None
        return lambda rule: project(aligned_map, ground_truth.grid, class_names, rule, mapper.device)

    def _load_scene(
        self, directory: Path, frames: Frames, ground_truth: Truth, result: SceneResult
    ) -> Callable[[Rule], Occupancy]:
        gaussians = read_ply(directory / "gaussians.ply")
        times, poses = read_trajectory(directory / "trajectory.txt")
        frame_indices = find_nearest_times(np.array(frames.times), times, _TIME_TOLERANCE)
        saved_poses = {int(index): pose for index, pose in zip(frame_indices, poses, strict=True) if index >= 0}
        alignment = fit_reference_alignment(saved_poses, frames.poses, self.alignment, is_metric=False)
        result.metrics = compute_tracking_metrics(saved_poses, frames.poses, len(frames))

        gaussians = gaussians[torch.cat([gaussians.means, gaussians.scales, gaussians.rotations], 1).isfinite().all(1)]
        gaussians = gaussians.replace(
            means=gaussians.means * alignment.scale, scales=gaussians.scales * alignment.scale
        )
        grid_from_scaled = alignment.transform_poses(torch.eye(4)[None]).numpy()
        grid_from_scaled[:, :3, 3] -= ground_truth.grid.origin
        aligned = AnchoredGaussians.from_unlabelled(gaussians).transform_from_anchors(grid_from_scaled)
        no_class_scores = torch.zeros(0, 0)
        return lambda rule: project_gaussians(aligned, no_class_scores, ground_truth.grid, (), rule, self.device)


def _build_default_mapper(scene: BenchmarkScene, device: torch.device) -> Mapper:
    return Mapper(KeyframeSlam(), device=device)
