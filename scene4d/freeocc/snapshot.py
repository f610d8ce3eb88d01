"""A map file that also holds the state of an unfinished mapping run. Every string key here is part of the format."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from scene4d.freeocc.mapping.map_builder import SessionState
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.storage import deserialise_map, open_map_file, select_by_prefix, serialise_map, write_map_file
from scene4d.utils.devices import Device
from scene4d.utils.errors import UserError

_VERSION = 1


@dataclass
class Snapshot:
    """The state of a `Mapper` between two frames."""

    scene_map: SceneMap
    session: SessionState
    next_frame_index: int
    slam_state: dict[str, np.ndarray]  # empty if the back end has no `get_state`
    alignment_state: dict[str, np.ndarray]  # empty unless the run continues a saved map
    metadata: Mapping[str, Any]  # the caller's, as JSON


def write_snapshot(path: Path, snapshot: Snapshot) -> None:
    """Write `snapshot` atomically, as a file that `load_map` also opens."""
    scene_map = snapshot.scene_map
    session = snapshot.session
    arrays, metadata = serialise_map(scene_map)
    arrays["snapshot/evidence"] = scene_map.buffer.columns.evidence
    arrays["snapshot/observation_times"] = np.array([each.observation_time for each in scene_map.keyframes], np.int64)
    for index, keyframe in enumerate(scene_map.keyframes):
        if keyframe.measured_depth is not None:
            arrays[f"snapshot/measured_depth/{index}"] = keyframe.measured_depth
    arrays |= {f"snapshot/slam/{key}": array for key, array in snapshot.slam_state.items()}
    arrays |= {f"snapshot/alignment/{key}": array for key, array in snapshot.alignment_state.items()}
    latest = session.latest_slam_keyframe
    state = {
        "version": _VERSION,
        "metadata": dict(snapshot.metadata),
        "next_frame_index": snapshot.next_frame_index,
        "observation_count": scene_map.observation_count,
        "departure_times": sorted(scene_map.departure_times),
        "has_moved_keyframes": scene_map.has_moved_keyframes,
        "first_keyframe": session.first_keyframe,
        "first_path_point": session.first_path_point,
        "culled_length": session.culled_length,
        "latest_slam_keyframe": latest and [int(latest[0]), latest[1].tolist()],
        "attachments": [[int(key), int(index), pose.tolist()] for key, (index, pose) in session.attachments.items()],
    }
    write_map_file(path, arrays, metadata | {"snapshot": json.dumps(state)})


def read_snapshot(path: Path, device: Device) -> Snapshot:
    """Invert `write_snapshot`. `device` is where text will be encoded."""
    with open_map_file(path) as (file, metadata):
        if "snapshot" not in metadata:
            raise UserError(f"{path} is a map without the state of a run, so it can be continued but not resumed.")
        state = json.loads(metadata["snapshot"])
        if state["version"] > _VERSION:
            raise UserError(f"{path} has version {state['version']} of the snapshot format. Update scene4d.")
        arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        scene_map = deserialise_map(arrays, metadata, device)
        scene_map.buffer.columns.evidence[:] = arrays["snapshot/evidence"]
        for index, time in enumerate(arrays.get("snapshot/observation_times", ())):
            scene_map.keyframes[index].observation_time = int(time)
            scene_map.keyframes[index].measured_depth = arrays.get(f"snapshot/measured_depth/{index}")
        scene_map.observation_count = state["observation_count"]
        scene_map.departure_times = set(state["departure_times"])
        scene_map.has_moved_keyframes = state["has_moved_keyframes"]
        latest = state["latest_slam_keyframe"]
        session = SessionState(
            first_keyframe=state["first_keyframe"],
            first_path_point=state.get("first_path_point", state["first_keyframe"]),
            culled_length=state.get("culled_length", 0),
            latest_slam_keyframe=(latest[0], np.array(latest[1])) if latest else None,
            attachments={key: (index, np.array(pose)) for key, index, pose in state["attachments"]},
        )
        return Snapshot(
            scene_map=scene_map,
            session=session,
            next_frame_index=state["next_frame_index"],
            slam_state=select_by_prefix(arrays, "snapshot/slam/"),
            alignment_state=select_by_prefix(arrays, "snapshot/alignment/"),
            metadata=state["metadata"],
        )
