"""Joining samples of one clip that were loaded separately, each with its own world frame and time zero."""

from collections.abc import Iterable

from torch import Tensor

from scene4d.geometry.boxes import Boxes
from scene4d.geometry.se3_torch import compose_poses, invert_pose
from scene4d.io.driving import DrivingSample


def rebase_sample(sample: DrivingSample, origin: DrivingSample) -> DrivingSample:
    """Return an unbatched `sample` in the world frame and on the clock of `origin`.

    Its poses are converted through `global_from_world`, which a sample with poses must have.
    """
    delay_s = (sample.start_us - origin.start_us).double() / 1e6
    rebased = sample.replace(
        times=(sample.times.double() + delay_s).float(),
        label_times=(sample.label_times.double() + delay_s).float(),
        start_us=origin.start_us,
        global_from_world=origin.global_from_world,
        held_out=None if sample.held_out is None else rebase_sample(sample.held_out, origin),
    )
    if sample.world_from_camera is not None and sample.world_from_vehicle is not None:
        assert origin.global_from_world is not None and sample.global_from_world is not None
        origin_from_world = compose_poses(invert_pose(origin.global_from_world), sample.global_from_world)
        rebased.world_from_camera = compose_poses(origin_from_world, sample.world_from_camera.double()).float()
        rebased.world_from_vehicle = compose_poses(origin_from_world, sample.world_from_vehicle.double()).float()
    return rebased


def join_samples(parts: Iterable[DrivingSample], timestamp_count: int) -> DrivingSample:
    """Concatenate unbatched samples in time, in the world frame and on the clock of the first.

    Each part is copied as it arrives, so only one needs to be in memory. `timestamp_count` is their total length. The
    result has the `held_out` of the last part.
    """
    joined = None
    boxes = []
    start = 0
    for part in parts:
        if joined is None:
            joined = part.replace(**_allocate_fields(part, timestamp_count))
        rebased = rebase_sample(part, joined)
        for name, field in _get_tensor_fields(rebased).items():
            getattr(joined, name)[start : start + len(field)] = field
        if part.boxes is not None:
            boxes += [part.boxes[row] for row in range(len(part.frames))]
        joined.held_out = rebased.held_out
        start += len(part.frames)
    assert joined is not None and start == timestamp_count
    return joined.replace(boxes=Boxes.stack(boxes) if boxes else None)


def _get_tensor_fields(sample: DrivingSample) -> dict[str, Tensor]:
    return sample.replace(boxes=None).get_timestamp_fields()


def _allocate_fields(sample: DrivingSample, timestamp_count: int) -> dict[str, Tensor]:
    fields = _get_tensor_fields(sample)
    return {name: field.new_empty(timestamp_count, *field.shape[1:]) for name, field in fields.items()}
