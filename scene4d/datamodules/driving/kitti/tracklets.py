"""The 3D boxes in a drive's `tracklet_labels.xml`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from jaxtyping import Float64, Int64
from scipy.spatial.transform import Rotation

from scene4d.io.files import wrap_read_errors

OBJECT_TYPES = ("Car", "Van", "Truck", "Pedestrian", "Person (sitting)", "Cyclist", "Tram", "Misc")


@dataclass(frozen=True)
class Tracklets:
    """One row for each object in each frame."""

    frame_numbers: Int64[np.ndarray, "n"]
    lidar_from_box: Float64[np.ndarray, "n 4 4"]  # at the box's centre
    size: Float64[np.ndarray, "n 3"]  # length, width, height
    label: Int64[np.ndarray, "n"]
    track: Int64[np.ndarray, "n"]


def read_tracklets(path: Path, labels_by_type: Mapping[str, int], other_label: int) -> Tracklets:
    """Read all boxes. An object whose type is not in `labels_by_type` gets `other_label`."""
    rows = []
    with wrap_read_errors(path, "KITTI's tracklet XML"):
        for track, tracklet in enumerate(ElementTree.parse(path).getroot().findall("tracklets/item")):
            label = labels_by_type.get(tracklet.findtext("objectType", "").strip(), other_label)
            first_frame, *size = _read_numbers(tracklet, "first_frame", "l", "w", "h")
            for offset, pose in enumerate(tracklet.findall("poses/item")):
                rows.append([first_frame + offset, label, track, *size, *_read_numbers(pose, "tx", "ty", "tz", "rz")])
        table = np.asarray_chkfinite(rows, np.float64).reshape(-1, 10)
    frame_numbers, labels, tracks = table[:, :3].astype(np.int64).T
    lidar_from_box = np.tile(np.eye(4), (len(table), 1, 1))
    lidar_from_box[:, :3, :3] = Rotation.from_rotvec(table[:, 9:] * [0, 0, 1]).as_matrix()
    lidar_from_box[:, :3, 3] = table[:, 6:9]
    lidar_from_box[:, 2, 3] += table[:, 5] / 2  # the file gives the centre of the bottom face
    return Tracklets(frame_numbers, lidar_from_box, table[:, 3:6], labels, tracks)


def _read_numbers(element: ElementTree.Element, *tags: str) -> list[float]:
    return [float(element.findtext(tag, f"a missing <{tag}>")) for tag in tags]
