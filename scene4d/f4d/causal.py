"""Causal inference: each timestamp is the last of its own window, so no prediction depends on a later frame."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Float, Float64
from torch import Tensor

from scene4d.datamodules.driving.joining import join_samples, rebase_sample
from scene4d.f4d.backbone.motion import compute_motion_features
from scene4d.f4d.model import Foundation4D
from scene4d.f4d.prediction import PoseSource, Prediction
from scene4d.geometry.se3_torch import compose_poses, invert_pose, transform_points
from scene4d.io.driving import DrivingSample
from scene4d.utils.errors import UserError

CAUSAL_CHUNK_LENGTH = 16  # the new timestamps that `eval` and `predict` load and predict at a time
_MAX_BATCH_PATCHES = 600_000  # encoder patches of the windows of one forward pass; one window may exceed it


@dataclass
class _History:
    """The latest timestamps, with everything that depends on one or two images alone."""

    inputs: DrivingSample
    features: Float[Tensor, "t c rows columns d"]
    motion_features: Float[Tensor, "t c patches m"]
    world_from_reference: list[Float64[Tensor, "4 4"] | None]  # None where the timestamp was not predicted

    def select_rows(self, rows: slice) -> "_History":
        """Return a copy of `rows`, which does not keep the other rows in memory."""
        indices = list(range(len(self.features))[rows])
        inputs = self.inputs.select_timestamps(indices)
        return _History(inputs, self.features[indices], self.motion_features[indices], self.world_from_reference[rows])


class CausalStream:
    """Predicts the timestamps of one clip in order. Each image is encoded once, and its features are cached.

    The result for a timestamp is that of the model on the window that ends there. It does not depend on how the clip is
    divided between calls, so a live rig can pass one timestamp at a time. Several are predicted in one batch.

    Args:
        model: In eval mode. Samples must be on its device.
        window_length: The timestamps that a prediction sees, its own included.
        tasks: The heads to run; by default all.
        poses: "predicted" chains each timestamp's motion since the previous one. The world is then the vehicle frame
            at the start of the first window. With "reference", each result has the poses and world of its sample.
        rig: As for `Foundation4D.forward`.
    """

    def __init__(
        self,
        model: Foundation4D,
        window_length: int,
        tasks: Collection[str] | None = None,
        poses: PoseSource = "predicted",
        rig: PoseSource = "reference",
    ) -> None:
        if window_length < 1:
            raise UserError(f"window_length must be >= 1, got {window_length}.")
        self.model = model
        self.window_length = window_length
        self.tasks = tasks
        self.poses = poses
        self.rig = rig
        self._history: _History | None = None

    @torch.no_grad()
    def add_context(self, sample: DrivingSample) -> None:
        """Append the timestamps of an unbatched `sample` without predicting them."""
        self._history = self._extend_history(sample).select_rows(slice(-self.window_length, None))

    @torch.no_grad()
    def predict(self, sample: DrivingSample) -> Prediction:
        """Append the timestamps of an unbatched `sample`, and return their prediction, also unbatched.

        The sample may begin with the last timestamp of the previous one. The fields without a time dimension, such as
        the sky and the poses of `sample.held_out`, are as of its last timestamp. Extra heads are not returned.
        """
        history = self._extend_history(sample)
        first_row = len(history.features) - len(sample.frames)
        held_out = None if sample.held_out is None else sample.held_out.remove_labels(self.poses == "reference")
        parts = []
        for rows in self._group_rows(history, first_row):
            windows = self._predict_windows(history, rows, held_out)
            parts.append(self._select_last_timestamps(windows, history, rows, first_row))
        last = parts[-1]
        prediction = Prediction.cat([part.replace(world_from_held_out_camera=None) for part in parts])
        prediction.pose_estimates = None if windows.pose_estimates is None else windows.pose_estimates[-1]
        if last.world_from_held_out_camera is not None:
            prediction.world_from_held_out_camera = last.world_from_held_out_camera[-1]
        if windows.colour_response is not None:
            prediction.sky = self.model.predict_sky(sample[None], prediction[None])[0]
            prediction.colour_response = windows.colour_response[-1]
        self._history = history.select_rows(slice(-self.window_length, None))
        return prediction

    def _extend_history(self, sample: DrivingSample) -> _History:
        """Return the earlier timestamps followed by those of `sample`, in the world and on the clock of `sample`."""
        inputs = sample.remove_labels(self.poses == "reference").replace(held_out=None, scored=None)
        earlier = self._get_history_before(sample)
        images = inputs.images if earlier is None else torch.cat([earlier.inputs.images[-1:], inputs.images])
        motion_features = compute_motion_features(images[None], self.model.architecture.matching_levels)[0]
        features = self.model.encode(inputs.images)
        unknown_poses: list[Tensor | None] = [None] * len(features)
        if earlier is None:
            return _History(inputs, features, motion_features, unknown_poses)
        features = torch.cat([earlier.features, features])
        earlier_inputs = inputs.replace(**rebase_sample(earlier.inputs, inputs).get_timestamp_fields())
        return _History(
            join_samples([earlier_inputs, inputs], len(features)),
            features,
            torch.cat([earlier.motion_features, motion_features[1:]]),
            earlier.world_from_reference + unknown_poses,
        )

    def _get_history_before(self, sample: DrivingSample) -> _History | None:
        if self._history is None:
            return None
        last_frame = int(self._history.inputs.frames[-1])
        first_frame = int(sample.frames[0])
        if first_frame < last_frame or sample.clip != self._history.inputs.clip:
            raise UserError(
                f"A CausalStream takes the frames of one clip in order, but got frame {first_frame} of clip "
                f"{int(sample.clip)} after frame {last_frame} of clip {int(self._history.inputs.clip)}."
            )
        if first_frame > last_frame:
            return self._history
        return self._history.select_rows(slice(-1)) if len(self._history.features) > 1 else None

    def _group_rows(self, history: _History, first_row: int) -> Iterator[range]:
        """Yield the rows from `first_row` on, in batches whose windows have equal length."""
        row_count = len(history.features)
        first_full_row = min(max(self.window_length - 1, first_row), row_count)
        for row in range(first_row, first_full_row):
            yield range(row, row + 1)
        window_patch_count = self.window_length * history.features[0, ..., 0].numel()
        batch_size = max(_MAX_BATCH_PATCHES // window_patch_count, 1)
        for row in range(first_full_row, row_count, batch_size):
            yield range(row, min(row + batch_size, row_count))

    def _predict_windows(self, history: _History, rows: range, held_out: DrivingSample | None) -> Prediction:
        """Run the model on the windows that end at `rows`. Its heads decode the last timestamp of each."""
        length = min(self.window_length, rows.start + 1)

        def gather_windows(field: Tensor) -> Tensor:
            return field[rows.start + 1 - length : rows.stop].unfold(0, length, 1).movedim(-1, 1).contiguous()

        fields = {name: gather_windows(field) for name, field in history.inputs.get_timestamp_fields().items()}
        batch = history.inputs.replace(held_out=held_out).map(lambda field: field.expand(len(rows), *field.shape))
        batch = batch.replace(**fields)
        start_times = batch.times[:, :1, :1]
        batch = batch.replace(times=batch.times - start_times, label_times=batch.label_times - start_times[..., 0])
        if batch.held_out is not None:
            batch.held_out = batch.held_out.replace(times=batch.held_out.times - start_times)
        motion_features = gather_windows(history.motion_features).clone()
        motion_features[:, 0] = 0  # a window's first timestamp has no predecessor
        features = gather_windows(history.features)
        return self.model(
            batch, features, self.tasks, self.poses, self.rig, last_only=True, motion_features=motion_features
        )

    def _select_last_timestamps(
        self, windows: Prediction, history: _History, rows: range, first_row: int
    ) -> Prediction:
        """Return each window's last timestamp in the stream's world, and record its pose in `history`."""
        last = Prediction(
            dense=windows.dense,
            gaussians=windows.gaussians,
            detections=windows.detections,
            occupancy=windows.occupancy,
            boxes=windows.boxes,
            world_from_camera=windows.world_from_camera,
            world_from_vehicle=windows.world_from_vehicle,
        )[:, -1]
        if windows.world_from_camera is None:
            return last
        assert last.world_from_camera is not None and last.world_from_vehicle is not None
        window_from_reference = windows.world_from_camera[:, :, 0].double()
        world_from_window = self._chain_windows(window_from_reference, history, rows)
        last.world_from_camera = compose_poses(world_from_window[:, None], last.world_from_camera).float()
        last.world_from_vehicle = compose_poses(world_from_window, last.world_from_vehicle).float()
        if (held_out_poses := windows.world_from_held_out_camera) is not None:
            last.world_from_held_out_camera = compose_poses(world_from_window[:, None, None], held_out_poses).float()
        if last.dense:  # a pointmap is relative to its window's first exposure, and the result's to the sample's
            world_from_first = history.world_from_reference[first_row]
            assert world_from_first is not None
            world_from_start = compose_poses(world_from_window, window_from_reference[:, 0])
            first_from_start = compose_poses(invert_pose(world_from_first), world_from_start).float()
            last.dense.points = transform_points(first_from_start[:, None, None, None], last.dense.points)
        return last

    def _chain_windows(
        self, window_from_reference: Float64[Tensor, "b t 4 4"], history: _History, rows: range
    ) -> Float64[Tensor, "b 4 4"]:
        """Return `world_from_window`, which moves each window's second-last pose onto that row's earlier result."""
        identity = torch.eye(4, dtype=torch.float64, device=window_from_reference.device)
        is_chained = self.poses == "predicted" and window_from_reference.shape[1] > 1
        reference_from_window = invert_pose(window_from_reference)
        transforms = []
        for index, row in enumerate(rows):
            previous = history.world_from_reference[row - 1] if is_chained else None
            transforms.append(identity if previous is None else previous @ reference_from_window[index, -2])
            history.world_from_reference[row] = transforms[-1] @ window_from_reference[index, -1]
        return torch.stack(transforms)
