"""Maps against ground truth: alignment, trajectory error, and occupancy counts pooled over scenes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from jaxtyping import Float64, Int64
from torch import Tensor

from scene4d.datamodules.indoor.benchmarks import Truth
from scene4d.freeocc.semantics.interface import Semantics, get_semantics_name
from scene4d.geometry.alignment import Similarity, align_poses, fit_umeyama
from scene4d.io.occupancy import OCCUPIED, Occupancy
from scene4d.metrics.accumulator import average_metrics
from scene4d.metrics.occupancy import OccupancyMetric
from scene4d.metrics.trajectory import trajectory_scores
from scene4d.utils.errors import UserError, make_unknown_choice_error

PosesByFrame = Mapping[int, np.ndarray]
"""`world_from_camera` by frame index."""

ALIGNMENT_DESCRIPTIONS = {
    "sim3": "Sim(3) fit of the keyframes' camera centres, without frame 0",
    "poses": "rigid fit of the cameras' positions and viewing directions, with scale only if the map has none",
}
MAIN_RULE = ""  # the suffix of the metrics of the main projection rule
_MIN_SIM3_CENTRE_COUNT = 5
# The camera centre and two points at about the distance of the surfaces, as columns, in metres in the camera frame.
_CONTROL_POINTS = 2.0 * torch.tensor([[0.0, 0.5, -0.5], [0, 0.3, 0.3], [0, 1, 1]]).double()


def fit_reference_alignment(
    estimated: PosesByFrame, reference: PosesByFrame, method: str, is_metric: bool = True
) -> Similarity:
    """Return `reference_from_estimated`.

    Args:
        estimated: The poses in the map's frame.
        reference: The poses in the frame of the ground truth.
        method: A key of `ALIGNMENT_DESCRIPTIONS`. With fewer than five centres, "sim3" falls back on "poses".
        is_metric: Whether "poses" keeps the scale of `estimated`.
    """
    if method not in ALIGNMENT_DESCRIPTIONS:
        raise make_unknown_choice_error("alignment", method, ALIGNMENT_DESCRIPTIONS)
    indices = sorted(estimated.keys() & reference.keys())
    if not indices:
        raise UserError("No tracked frame has a reference pose, so the map cannot be aligned with the ground truth.")
    source = torch.from_numpy(np.array([estimated[index] for index in indices]))
    target = torch.from_numpy(np.array([reference[index] for index in indices]))
    is_used = torch.tensor(indices) > 0
    if method == "sim3" and is_used.sum() >= _MIN_SIM3_CENTRE_COUNT:
        rotation = align_poses(source, target).rotation
        return fit_umeyama(source[is_used, :3, 3], target[is_used, :3, 3], fallback_rotation=rotation)
    scale = 1.0 if is_metric else fit_umeyama(source[:, :3, 3], target[:, :3, 3]).scale
    rigid = fit_umeyama(
        _transform_control_points(source, scale), _transform_control_points(target, 1), with_scale=False
    )
    return Similarity(rigid.rotation, rigid.translation, scale)


def _transform_control_points(poses: Float64[Tensor, "n 4 4"], scale: float) -> Float64[Tensor, "points 3"]:
    return (poses[:, :3, 3:] * scale + poses[:, :3, :3] @ _CONTROL_POINTS).mT.flatten(0, 1)


def compute_tracking_metrics(estimated: PosesByFrame, reference: PosesByFrame, frame_count: int) -> dict[str, float]:
    """Return the trajectory errors on the frames that have both poses, and the fraction of frames that was tracked."""
    indices = sorted(estimated.keys() & reference.keys())
    estimated_poses = np.array([estimated[index] for index in indices])
    reference_poses = np.array([reference[index] for index in indices])
    return trajectory_scores(estimated_poses, reference_poses) | {"trajectory/tracked": len(estimated) / frame_count}


def count_occupancy_confusion(
    occupancy: Occupancy | None, ground_truth: Truth, classes: Sequence[str]
) -> OccupancyMetric:
    """Compare `occupancy` with the ground truth, on the latter's grid. None counts as an empty map."""
    predicted = np.zeros(ground_truth.grid.shape, np.int32)
    if occupancy:
        unlabelled = np.int32(len(classes) + 1)
        predicted += np.where(occupancy.label > 0, occupancy.label, unlabelled)
        predicted *= occupancy.state == OCCUPIED
    metric = OccupancyMetric(classes)
    metric.update(torch.from_numpy(predicted), torch.from_numpy(ground_truth.labels))
    return metric


def describe_semantics(semantics: Semantics | None) -> dict[str, Any]:
    """Return the protocol's entries for the source of embeddings."""
    prompt_config = semantics.language.prompt_config if semantics else None
    return {"semantics": get_semantics_name(semantics), **({"encoder": prompt_config.model} if prompt_config else {})}


@dataclass
class SceneResult:
    """One scene's contribution to a benchmark's metrics.

    Attributes:
        confusions: The [ground truth, predicted] counts of `OccupancyMetric`, by the suffix of each projection rule.
            They are those of an empty map if the scene failed, and absent if its ground truth is unreadable.
        metrics: Those that are averaged over scenes.
        has_labels: Whether the map has semantics.
        protocol: How the scene was mapped.
        failure: The error message, if the scene could not be mapped.
    """

    classes: tuple[str, ...]
    confusions: dict[str, Int64[np.ndarray, "1 labels labels"]] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    has_labels: bool = False
    protocol: dict[str, Any] = field(default_factory=dict)
    failure: str | None = None


def validate_scored_classes(scored_classes: Sequence[str] | None, classes: Sequence[str]) -> list[str]:
    """Return the classes in mIoU: `scored_classes`, or all if it is None."""
    for name in scored_classes or ():
        if name not in classes:
            raise make_unknown_choice_error("class", name, classes)
    return list(scored_classes or classes)


def compute_benchmark_metrics(
    results: Mapping[str, SceneResult], scored_classes: Sequence[str] | None = None, top_k: Sequence[int] = ()
) -> dict[str, float]:
    """Pool the scenes' counts, then divide. Return {} if no scene was mapped.

    mIoU is the mean over `scored_classes`, in which an absent class scores 0. For each k in `top_k`, it is also
    given over the k most frequent and the k best classes.
    """
    mapped = [result for result in results.values() if result.failure is None]
    if not mapped:
        return {}
    has_labels = any(result.has_labels for result in mapped)
    headline_names = ["occupancy/iou", "occupancy/miou"] if has_labels else ["occupancy/iou"]

    def pool_results(pooled_results: Sequence[SceneResult], suffix: str) -> dict[str, float]:
        confusion = np.sum([result.confusions[suffix] for result in pooled_results], axis=0)
        return _compute_occupancy_metrics(confusion, mapped[0].classes, scored_classes, top_k, has_labels)

    metrics = average_metrics(result.metrics for result in mapped)
    metrics |= {"scenes/mapped": len(mapped), "scenes/failed": len(results) - len(mapped)}
    for suffix in mapped[0].confusions:
        pooled = pool_results(mapped, suffix)
        metrics |= pooled if suffix == MAIN_RULE else {name + suffix: pooled[name] for name in headline_names}
    with_failed = pool_results([result for result in results.values() if result.confusions], MAIN_RULE)
    metrics |= {f"{name}_with_failed": with_failed[name] for name in headline_names}
    for scene, result in results.items():
        metrics[f"scenes/iou/{scene}"] = 0.0 if result.failure else pool_results([result], MAIN_RULE)["occupancy/iou"]
    return metrics


def _compute_occupancy_metrics(
    confusion: Int64[np.ndarray, "1 labels labels"],
    classes: Sequence[str],
    scored_classes: Sequence[str] | None,
    top_k: Sequence[int],
    has_labels: bool,
) -> dict[str, float]:
    metric = OccupancyMetric(classes)
    metric.add("confusion", confusion)
    metrics = {"occupancy/iou": 0.0} | metric.compute()
    if not has_labels:
        return {name: value for name, value in metrics.items() if "iou/" not in name and "miou" not in name}
    ious = np.array([metrics.get(f"occupancy/iou/{name}", 0.0) for name in classes])
    metrics["occupancy/miou"] = float(ious[[classes.index(name) for name in scored_classes or classes]].mean())
    voxel_counts = confusion.sum((0, 2))[1:-1]
    by_frequency = np.argsort(-voxel_counts, kind="stable")
    for k in top_k:
        if 0 < k <= len(classes):
            metrics[f"occupancy/miou_top{k}_by_score"] = float(np.sort(ious)[-k:].mean())
            metrics[f"occupancy/miou_top{k}_by_frequency"] = float(ious[by_frequency[:k]].mean())
    return metrics
