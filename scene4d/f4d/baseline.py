"""A baseline that ignores the images and predicts statistics of the training split."""

from collections.abc import Collection, Iterable

import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from torch import Tensor

from scene4d.f4d.evaluation import ValidationOutput
from scene4d.f4d.heads.dense import DensePrediction
from scene4d.f4d.heads.detection import MAX_BOXES
from scene4d.f4d.heads.gaussians import downsample_colours
from scene4d.f4d.heads.occupancy import OccupancyPrediction
from scene4d.f4d.heads.poses import PoseEstimates
from scene4d.f4d.prediction import PoseSource, Prediction, set_camera_poses
from scene4d.geometry.boxes import Boxes
from scene4d.geometry.se3_torch import (
    compose_poses,
    invert_pose,
    make_pose,
    quaternion_to_rotation,
    rotation_to_quaternion,
)
from scene4d.io.driving import FREE_LABEL, IGNORE_LABEL, DrivingSample

_BOX_CLUSTER_RADIUS_M = 2.0
_MIN_INTERVAL_S = 1e-3


class DatasetPriorBaseline:
    """Predicts the same for every window.

    That is each pixel's median depth and mean colour, the mean rig, a straight drive at the mean velocity, each
    voxel's most frequent label, and boxes where they are most frequent.

    Args:
        windows: Unbatched training samples.
        tasks: The outputs to predict.
        rig: Whether the known calibration or the mean rig places the cameras.
    """

    def __init__(self, windows: Iterable[DrivingSample], tasks: Collection[str], rig: PoseSource = "reference") -> None:
        self.tasks = tasks
        self.rig = rig
        samples = DrivingSample.stack([window.select_timestamps([0, len(window.frames) - 1]) for window in windows])
        self.colours = downsample_colours(samples.images[:, 0]).mean(0)
        reference_from_vehicle = invert_pose(samples.vehicle_from_camera[:, :1])
        self.reference_from_camera = _average_poses(compose_poses(reference_from_vehicle, samples.vehicle_from_camera))
        self.velocity = _compute_mean_velocity(samples)
        self.depth = None if samples.depth is None else _compute_median_depth(samples.depth[:, 0])
        self.occupancy = None if samples.occupancy is None else _compute_modal_labels(samples.occupancy[:, 0])
        self.boxes = None
        if samples.boxes is not None:
            self.boxes = _select_frequent_boxes(samples.boxes[:, 0][samples.boxes.valid[:, 0]])

    def predict_window(self, batch: DrivingSample) -> ValidationOutput:
        """Return the prediction for a batch of one window."""
        timestamp_count = batch.frames.shape[1]

        def repeat_over_time(value: Tensor) -> Tensor:
            return value.expand(1, timestamp_count, *value.shape)

        prediction = Prediction()
        if "geo" in self.tasks:
            start_from_reference = make_pose(repeat_over_time(torch.eye(3)), batch.times[..., :1] * self.velocity)
            prediction.pose_estimates = PoseEstimates(
                self.reference_from_camera[None, None], start_from_reference[:, None, None]
            )
            set_camera_poses(prediction, prediction.pose_estimates, batch, self.rig)
            if self.depth is not None:
                ones = repeat_over_time(torch.ones_like(self.depth))
                prediction.dense = DensePrediction(
                    depth=repeat_over_time(self.depth),
                    confidence=ones,
                    points=ones[..., None].expand(*ones.shape, 3),
                    point_confidence=ones,
                )
        if "det" in self.tasks and self.boxes:
            prediction.boxes = self.boxes.map(repeat_over_time)
        if "occ" in self.tasks and self.occupancy is not None:
            prediction.occupancy = OccupancyPrediction(repeat_over_time(self.occupancy))
        renders = None
        if "gs" in self.tasks and batch.held_out is not None:
            renders = self.colours.expand(batch.held_out.frames.shape[1], *self.colours.shape)
        return ValidationOutput(batch[0], prediction[0], renders)


def _average_poses(poses: Float[Tensor, "n c 4 4"]) -> Float[Tensor, "c 4 4"]:
    quaternions = rotation_to_quaternion(poses[..., :3, :3])
    signs = (quaternions * quaternions[0]).sum(-1, keepdim=True).sign()  # q and -q are the same rotation
    return make_pose(quaternion_to_rotation((quaternions * signs).mean(0)), poses[..., :3, 3].mean(0))


def _compute_mean_velocity(samples: DrivingSample) -> Float[Tensor, "3"]:
    """Return the reference camera's mean velocity in its own frame, in metres per second."""
    if samples.world_from_camera is None:
        return torch.zeros(3)
    first_from_world = invert_pose(samples.world_from_camera[:, 0, 0])
    first_from_last = compose_poses(first_from_world, samples.world_from_camera[:, 1, 0])
    return (first_from_last[:, :3, 3] / samples.times[:, 1, :1].clamp(min=_MIN_INTERVAL_S)).mean(0)


def _compute_median_depth(depths: Float[Tensor, "n c h w"]) -> Float[Tensor, "c h w"]:
    """Return each pixel's median; a pixel that never has depth takes the median of all pixels."""
    depths = depths.where(depths > 0, torch.nan)
    return depths.nanmedian(0).values.nan_to_num(float(depths.nanmedian()))


def _compute_modal_labels(grids: UInt8[Tensor, "n x y z"]) -> UInt8[Tensor, "x y z"]:
    labels = grids.mode(0).values
    return labels.where(labels != IGNORE_LABEL, FREE_LABEL)


def _select_frequent_boxes(boxes: Boxes) -> Boxes:
    """Score each box by its neighbours of the same class, and apply greedy non-maximum suppression."""
    distances = torch.cdist(boxes.centre[:, :2], boxes.centre[:, :2])
    is_neighbour = (distances < _BOX_CLUSTER_RADIUS_M) & (boxes.label[:, None] == boxes.label)
    neighbour_counts = is_neighbour.sum(1).float()
    is_candidate = torch.ones(len(is_neighbour), dtype=torch.bool)
    selected_indices: list[int] = []
    while is_candidate.any() and len(selected_indices) < MAX_BOXES:
        best_index = int((neighbour_counts * is_candidate).argmax())
        selected_indices.append(best_index)
        is_candidate &= ~is_neighbour[best_index]
    return boxes.replace(score=F.normalize(neighbour_counts, p=1, dim=0))[selected_indices]
