"""Turns the tracker's results into `SlamUpdate`s. The mapper only ever holds frames of one submap."""

from dataclasses import replace

import numpy as np

from scene4d.freeocc.slam.interface import SlamState, SlamUpdate
from scene4d.freeocc.slam.keyframes import RelativePose
from scene4d.freeocc.slam.state import pack_indices
from scene4d.io.indoor import Frame
from scene4d.utils.jit import jit


class KeyframePublisher:
    def __init__(self, relative_poses: dict[int, RelativePose]) -> None:
        """`relative_poses` is the tracker's own dictionary, by frame index, and is only read."""
        self.pending_keyframes: dict[int, Frame] = {}
        self.pending_observations: dict[int, Frame] = {}
        self._relative_poses = relative_poses
        self._published_indices: list[int] = []

    @property
    def submap_id(self) -> int | None:
        """The submap of the published keyframes, or None before the first."""
        return self._relative_poses[self._published_indices[0]].submap_id if self._published_indices else None

    def publish(self, submap_id: int, include_moved: bool) -> SlamUpdate:
        """Publish a submap's pending frames that have depth; with `include_moved`, also all earlier poses again."""
        poses = self._relative_poses
        update = SlamUpdate(restart=self.submap_id not in (None, submap_id))
        if update.restart:
            self._published_indices = []
        if include_moved:
            update.moved = {index: poses[index].world_from_camera for index in self._published_indices}
        for index in [index for index in self.pending_keyframes if poses[index].submap_id == submap_id]:
            frame = self.pending_keyframes.pop(index)
            if frame.depth is not None and _has_nonzero(frame.depth):
                update.keyframes.append(replace(frame, world_from_camera=poses[index].world_from_camera))
                self._published_indices.append(index)
        for index, frame in self.pending_observations.items():
            if poses[index].submap_id == submap_id and frame.depth is not None and _has_nonzero(frame.depth):
                update.observations.append(replace(frame, world_from_camera=poses[index].world_from_camera))
        self.pending_observations.clear()
        return update

    def get_state(self) -> dict[str, np.ndarray]:
        return {
            "publisher/pending_keyframes": pack_indices(self.pending_keyframes),
            "publisher/pending_observations": pack_indices(self.pending_observations),
            "publisher/published": pack_indices(self._published_indices),
        }

    def set_state(self, state: SlamState, frames: dict[int, Frame]) -> None:
        """`frames` holds the pending frames by index."""
        self.pending_keyframes = {index: frames[index] for index in state["publisher/pending_keyframes"].tolist()}
        self.pending_observations = {index: frames[index] for index in state["publisher/pending_observations"].tolist()}
        self._published_indices = state["publisher/published"].tolist()


@jit
def _has_nonzero(depth: np.ndarray) -> bool:
    """Unlike NumPy's `any`, this stops at the first non-zero value and does not release the GIL."""
    return bool(depth.any())
