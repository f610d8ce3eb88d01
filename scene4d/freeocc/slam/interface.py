"""The interface between a SLAM back end and the mapper."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np

from scene4d.io.indoor import Frame
from scene4d.utils.errors import UserError, make_unknown_choice_error

SlamState = Mapping[str, np.ndarray]


@dataclass
class SlamUpdate:
    """The changes since the previous update. A keyframe is identified by its `Frame.index`.

    Attributes:
        keyframes: New keyframes, each with the back end's depth and `world_from_camera`.
        moved: The corrected `world_from_camera` of earlier keyframes, by frame index.
        restart: Discard all earlier keyframes first: tracking was lost, and a later submap is larger.
        observations: Tracked frames with sensor depth that are too close to the previous keyframe to be one. The
            mapper compares them with the map, to detect changes in the scene. They never appear in `moved`.
    """

    keyframes: list[Frame] = field(default_factory=list)
    moved: dict[int, np.ndarray] = field(default_factory=dict)
    restart: bool = False
    observations: list[Frame] = field(default_factory=list)

    def merge_with(self, later: "SlamUpdate") -> "SlamUpdate":
        """Return one update with the effect of this one followed by `later`. Observations keep their poses."""
        if later.restart:
            return later
        moved = self.moved | later.moved
        keyframes = [
            replace(keyframe, world_from_camera=moved.pop(keyframe.index, keyframe.world_from_camera))
            for keyframe in self.keyframes
        ]
        return SlamUpdate(keyframes + later.keyframes, moved, self.restart, self.observations + later.observations)


class Slam(Protocol):
    """A SLAM back end.

    It may also define `flush`, `close` and `copies_frames` (see `flush_slam`, `close_slam` and `track_frame`), and
    follow `ResumableSlam`.
    """

    metric: bool  # False if the scale is arbitrary

    @property
    def protocol(self) -> dict[str, Any]:
        """Entries for the `protocol` of the run's metrics.json."""

    def track(self, frame: Frame) -> SlamUpdate:
        """Process the next frame."""

    def finish(self) -> SlamUpdate:
        """Run any final optimisation, and return all pending changes."""

    def trajectory(self) -> dict[int, np.ndarray]:
        """Return [4, 4] `world_from_camera` by frame index, for the frames that were tracked."""


@runtime_checkable
class ResumableSlam(Protocol):
    """A back end whose state can be saved. Any other is resumed by calling `track` with the earlier frames again."""

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the state as numeric arrays. Call it after `flush_slam` and before `finish`.

        `state["frame_indices"]` lists, in ascending order, the frames that `set_state` reads.
        """

    def set_state(self, state: SlamState, frames: Iterable[Frame]) -> None:
        """Restore `state` in a new back end with the same settings. `frames` must include `state["frame_indices"]`."""


def track_frame(slam: Slam, frame: Frame) -> SlamUpdate:
    """Call `slam.track` so that the caller may then overwrite the frame's arrays.

    The frame is copied, unless the back end's own class sets `copies_frames = True` because it copies what it keeps.
    """
    return slam.track(frame if vars(type(slam)).get("copies_frames") else copy_frame(frame))


def flush_slam(slam: Slam) -> list[SlamUpdate]:
    """Wait for the frames that `slam` is still processing, and return their updates in order."""
    return slam.flush() if hasattr(slam, "flush") else []


def close_slam(slam: Slam) -> None:
    """Stop the threads of `slam`, if it has any. Its trajectory and protocol stay readable."""
    if hasattr(slam, "close"):
        slam.close()


def copy_frame(frame: Frame) -> Frame:
    """Return a frame that shares no array with `frame`, so that the caller may overwrite its buffers."""
    arrays: dict[str, Any] = {
        name: value.copy() for name, value in vars(frame).items() if isinstance(value, np.ndarray)
    }
    return replace(frame, **arrays, stereo=deepcopy(frame.stereo), imu=deepcopy(frame.imu))


def is_rgbd_mode(mode: str) -> bool:
    """Return True for "rgbd" and False for "mono"; raise `UserError` otherwise."""
    if mode not in ("rgbd", "mono"):
        raise make_unknown_choice_error("mode", mode, ("rgbd", "mono"))
    return mode == "rgbd"


def validate_positive(**settings: float) -> None:
    """Raise `UserError` unless each `slam.<name>` is a number > 0."""
    for name, value in settings.items():
        if not isinstance(value, int | float) or not value > 0:
            raise UserError(f"slam.{name} must be a positive number, got {value!r}.")


def validate_non_negative(**settings: float) -> None:
    """Raise `UserError` unless each `slam.<name>` is a number >= 0."""
    for name, value in settings.items():
        if not isinstance(value, int | float) or not value >= 0:
            raise UserError(f"slam.{name} must be a number >= 0, got {value!r}.")
