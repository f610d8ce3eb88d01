"""The model's output, and its camera poses in the window's world frame."""

from dataclasses import dataclass
from typing import Literal

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from scene4d.f4d.heads.denoising import DenoisingQueries
from scene4d.f4d.heads.dense import DensePrediction
from scene4d.f4d.heads.detection import Detections
from scene4d.f4d.heads.occupancy import OccupancyPrediction
from scene4d.f4d.heads.poses import PoseEstimates
from scene4d.geometry.boxes import Boxes
from scene4d.geometry.gaussians import GaussianAttributes
from scene4d.geometry.se3_torch import compose_poses, invert_pose
from scene4d.geometry.tensors import TensorFields
from scene4d.io.driving import EGO_CLASS, IMAGE_CLASSES, DrivingSample

PoseSource = Literal["predicted", "reference"]


@dataclass
class Prediction(TensorFields):
    """Leading dimensions are those of the batch. The outputs of a disabled head are None."""

    dense: DensePrediction | None = None  # [b, t, c]
    gaussians: GaussianAttributes | None = None  # [b, t, c, h, w], each in its camera's frame
    detections: Detections | None = None  # [b, t]
    occupancy: OccupancyPrediction | None = None  # [b, t]
    boxes: Boxes | None = None  # [b, t, n], each in its timestamp's vehicle frame, best first; at inference
    denoising: DenoisingQueries | None = None  # [b * t]; in training
    pose_estimates: PoseEstimates | None = None
    world_from_camera: Float[Tensor, "b t c 4 4"] | None = None  # at each exposure
    world_from_vehicle: Float[Tensor, "b t 4 4"] | None = None  # at each label time
    world_from_held_out_camera: Float[Tensor, "b v c 4 4"] | None = None  # at each held-out exposure
    sky: Float[Tensor, "b 6 3 size size"] | None = None  # a cubemap along the world's axes
    colour_response: Float[Tensor, "b c 3 4"] | None = None
    extra: dict[str, Tensor] | None = None  # by the name of the head


def mask_padding(prediction: Prediction, is_padding: Bool[Tensor, "b t c h w"]) -> None:
    """Give padded pixels the ego class and no opacity, in place, so that they make neither points nor Gaussians."""
    if dense := prediction.dense:
        semantics = dense.semantics
        if semantics is None:
            semantics = torch.full_like(is_padding, IMAGE_CLASSES.index("other"), dtype=torch.uint8)
        dense.semantics = semantics.masked_fill(is_padding, EGO_CLASS)
    if prediction.gaussians:
        prediction.gaussians.opacities = prediction.gaussians.opacities * ~is_padding


def set_camera_poses(prediction: Prediction, estimates: PoseEstimates, batch: DrivingSample, rig: PoseSource) -> None:
    """Set the world poses of `prediction`. The world is the vehicle frame at the first label time.

    `rig` selects the extrinsics that attach the cameras to the trajectory: the calibration, or the rig head's.
    """
    reference_from_vehicle = invert_pose(batch.vehicle_from_camera[:, :1])
    if rig == "reference":
        reference_from_camera = compose_poses(reference_from_vehicle, batch.vehicle_from_camera)
    else:
        reference_from_camera = estimates.reference_from_camera[:, -1]
    start_from_reference = estimates.interpolate_reference_poses(batch.times, batch.label_times)
    start_from_vehicle = compose_poses(start_from_reference, reference_from_vehicle)
    world_from_start = invert_pose(start_from_vehicle[:, :1])

    def compute_world_from_camera(times: Tensor) -> Tensor:
        start_from_camera = estimates.interpolate_camera_poses(batch.times, times, reference_from_camera)
        return compose_poses(world_from_start[:, None], start_from_camera)

    prediction.world_from_vehicle = compose_poses(world_from_start, start_from_vehicle)
    prediction.world_from_camera = compute_world_from_camera(batch.times)
    prediction.world_from_held_out_camera = compute_world_from_camera(batch.held_out.times) if batch.held_out else None


def compute_ego_velocity(
    world_from_vehicle: Float[Tensor, "b t 4 4"], times: Float[Tensor, "b t"]
) -> Float[Tensor, "b t 3"]:
    """Return forward and left speed in m/s and yaw rate in rad/s, by backward differences; zero for one timestamp."""
    if times.shape[1] == 1:
        return times.new_zeros(*times.shape, 3)
    current_from_previous = compose_poses(invert_pose(world_from_vehicle[:, 1:]), world_from_vehicle[:, :-1])
    yaw = torch.atan2(current_from_previous[..., 1, :1], current_from_previous[..., 0, :1])
    velocity = -torch.cat([current_from_previous[..., :2, 3], yaw], -1) / times.diff(dim=1)[..., None]
    return torch.cat([velocity[:, :1], velocity], 1)
