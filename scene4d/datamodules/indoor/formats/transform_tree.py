"""The tree of coordinate frames that /tf and /tf_static describe."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float64

from scene4d.datamodules.indoor.formats.ros_messages import get_stamp_seconds, parse_transform
from scene4d.io.trajectory import make_poses_from_vectors, sample_poses

_TIME_TOLERANCE = 0.25  # seconds between an image and the transforms around it


class TransformTree:
    """Each frame's parent, and its `parent_from_child` over time."""

    def __init__(self) -> None:
        self._parents: dict[str, str] = {}
        self._vectors_by_time: dict[str, dict[float, list[float]]] = defaultdict(dict)
        self._static_children: set[str] = set()

    @property
    def frame_ids(self) -> set[str]:
        return {*self._parents, *self._parents.values()}

    def add_transform(self, message: Any, is_static: bool) -> None:
        """Add a TransformStamped, unless it is the zero or NaN placeholder of a tracker that has not started."""
        vector = parse_transform(message.transform)
        if not (np.isfinite(vector).all() and any(vector[3:])):
            return
        child = message.child_frame_id.lstrip("/")
        self._parents[child] = message.header.frame_id.lstrip("/")
        self._vectors_by_time[child][0 if is_static else get_stamp_seconds(message)] = vector
        if is_static:
            self._static_children.add(child)

    def limit_history(self, duration: float) -> None:
        """Keep each frame's transforms within `duration` seconds of the one that was added last."""
        for child, vectors in self._vectors_by_time.items():
            last_stamp = next(reversed(vectors))
            self._vectors_by_time[child] = {
                stamp: vector for stamp, vector in vectors.items() if abs(stamp - last_stamp) <= duration
            }

    def get_latest_time(self, frame_id: str) -> float:
        """Return the time up to which the transforms from `frame_id` to the root are known; inf if they are static."""
        children = set(self.list_ancestors(frame_id)[:-1]) - self._static_children
        return min((next(reversed(self._vectors_by_time[child])) for child in children), default=np.inf)

    def look_up_transforms(
        self, target: str, source: str, times: Sequence[float] | np.ndarray
    ) -> Float64[np.ndarray, "times 4 4"] | None:
        """Return `target_from_source` at each time, NaN where it is unknown; None if the frames are not connected."""
        source_ancestors = self.list_ancestors(source.lstrip("/"))
        target_ancestors = self.list_ancestors(target.lstrip("/"))
        root = next((frame_id for frame_id in source_ancestors if frame_id in target_ancestors), None)
        if root is None:
            return None
        root_from_source = self._compose_chain(source_ancestors[: source_ancestors.index(root)], times)
        root_from_target = self._compose_chain(target_ancestors[: target_ancestors.index(root)], times)
        is_known = np.isfinite(root_from_target).all((1, 2), keepdims=True)
        target_from_root = np.linalg.inv(np.where(is_known, root_from_target, np.eye(4)))
        return np.where(is_known, target_from_root @ root_from_source, np.nan)

    def list_ancestors(self, frame_id: str) -> list[str]:
        """Return `frame_id`, its parent, and so on to the root."""
        ancestors = [frame_id]
        while (parent := self._parents.get(ancestors[-1])) is not None and parent not in ancestors:
            ancestors.append(parent)
        return ancestors

    def _compose_chain(self, children: list[str], times: Sequence[float] | np.ndarray) -> np.ndarray:
        """Return the transform from the first of `children` to the parent of the last."""
        composed = np.tile(np.eye(4), (len(times), 1, 1))
        for child in children:
            stamps = sorted(self._vectors_by_time[child])
            poses = make_poses_from_vectors(np.array([self._vectors_by_time[child][stamp] for stamp in stamps]))
            if child in self._static_children or np.ptp(poses, axis=0).max() == 0:
                composed = poses[-1] @ composed
            else:
                sampled = sample_poses(np.array(stamps), poses, times, _TIME_TOLERANCE)
                composed = np.stack([np.full((4, 4), np.nan) if pose is None else pose for pose in sampled]) @ composed
        return composed
