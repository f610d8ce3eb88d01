"""Conversion of SLAM state to and from flat dictionaries of numeric arrays, for resuming a run."""

from collections.abc import Iterable, Iterator

import numpy as np

from scene4d.freeocc.slam.frame_pyramid import FramePyramid
from scene4d.freeocc.slam.interface import SlamState, copy_frame
from scene4d.freeocc.slam.keyframes import InverseDepthPoints, SlamKeyframe
from scene4d.io.indoor import Frame
from scene4d.utils.errors import UserError


def pack_indices(indices: Iterable[int]) -> np.ndarray:
    """Return a 1D int64 array, also if `indices` is empty."""
    return np.array(list(indices), np.int64)


def pack_poses(poses: Iterable[np.ndarray]) -> np.ndarray:
    """Return an [N, 4, 4] float64 array, also if `poses` is empty."""
    return np.array(list(poses), np.float64).reshape(-1, 4, 4)


def select_state_frames(state: SlamState, frames: Iterable[Frame]) -> Iterator[Frame]:
    """Yield copies of the frames in `state["frame_indices"]`, and read no further than the last of them."""
    missing_indices = set(state["frame_indices"].tolist())
    for frame in frames if missing_indices else ():
        if frame.index in missing_indices:
            missing_indices.remove(frame.index)
            yield copy_frame(frame)
            if not missing_indices:
                return
    if missing_indices:
        raise UserError(f"Cannot resume SLAM: frame {min(missing_indices)} of the saved state is not in the recording.")


def pack_keyframes(keyframes: list[SlamKeyframe]) -> dict[str, np.ndarray]:
    """Return the keyframes' poses, points and covisibility edges, without their images."""
    positions = {keyframe: position for position, keyframe in enumerate(keyframes)}
    edges = [(source, target) for source in keyframes for target in source.covisibility_edges]
    point_rows = [
        np.column_stack([each.coordinates, each.inverse_depth_std, each.sensor_inverse_depth, each.sensor_information])
        for each in (keyframe.points for keyframe in keyframes)
    ]
    matches = [source.covisibility_edges[target] for source, target in edges]
    masks = {
        f"dynamic_masks/{keyframe.pyramid.index}": keyframe.pyramid.dynamic_mask
        for keyframe in keyframes
        if keyframe.pyramid.dynamic_mask is not None
    }
    return masks | {
        "keyframes/frame_index": pack_indices(keyframe.pyramid.index for keyframe in keyframes),
        "keyframes/camera_from_world": pack_poses(keyframe.camera_from_world for keyframe in keyframes),
        "keyframes/median_depth": np.array([keyframe.median_depth for keyframe in keyframes], np.float64),
        "keyframes/scale": np.array([keyframe.scale for keyframe in keyframes], np.float64),
        "keyframes/submap_id": pack_indices(keyframe.submap_id for keyframe in keyframes),
        "keyframes/point_count": pack_indices(map(len, point_rows)),
        "keyframes/points": np.concatenate([np.zeros((0, 7)), *point_rows]),
        "keyframes/point_status": np.concatenate([np.zeros(0, np.int8), *(each.points.status for each in keyframes)]),
        "edges/source": pack_indices(positions[source] for source, _ in edges),
        "edges/target": pack_indices(positions[target] for _, target in edges),
        "edges/matches": np.concatenate([np.zeros((0, 5), np.float32), *matches]),
    }


def unpack_keyframes(state: SlamState, pyramids: dict[int, FramePyramid]) -> list[SlamKeyframe]:
    """Invert `pack_keyframes`. `pyramids` holds each keyframe's pyramid by frame index."""
    point_counts = state["keyframes/point_count"]
    all_point_rows = np.split(state["keyframes/points"], point_counts.cumsum()[:-1])
    status = state.get("keyframes/point_status", np.zeros(point_counts.sum(), np.int8))
    all_status = np.split(status, point_counts.cumsum()[:-1])
    keyframes = []
    for position, frame_index in enumerate(state["keyframes/frame_index"].tolist()):
        rows = all_point_rows[position]
        keyframe = SlamKeyframe(
            pyramid=pyramids[frame_index].mask_region(state.get(f"dynamic_masks/{frame_index}")),
            camera_from_world=state["keyframes/camera_from_world"][position].copy(),
            points=InverseDepthPoints(
                rows[:, :4].copy(), rows[:, 4].copy(), rows[:, 5].copy(), rows[:, 6].copy(), all_status[position].copy()
            ),
            median_depth=float(state["keyframes/median_depth"][position]),
            submap_id=int(state["keyframes/submap_id"][position]),
            scale=float(state["keyframes/scale"][position]),
        )
        keyframes.append(keyframe)
    all_matches = np.split(state["edges/matches"], point_counts[state["edges/source"]].cumsum())[:-1]
    for source, target, matches in zip(state["edges/source"], state["edges/target"], all_matches, strict=True):
        keyframes[source].covisibility_edges[keyframes[target]] = matches.copy()
    return keyframes
