"""`objects.json`. docs/reference/map-formats.md describes the format; every string key here is part of it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from scipy.spatial.transform import Rotation

from scene4d.freeocc.objects.boxes import UprightBox
from scene4d.freeocc.objects.map_object import MapObject
from scene4d.io.files import write_text

FILE_NAME = "objects.json"
VERSION = 1


def write_objects(path: Path, objects: Sequence[MapObject], metric: bool) -> None:
    """Write `objects` atomically. `metric` is False if their lengths are in an arbitrary unit."""
    write_text(path, json.dumps(serialise_objects(objects, metric), ensure_ascii=False) + "\n")


def serialise_objects(objects: Sequence[MapObject], metric: bool) -> dict[str, Any]:
    """Return the content of `objects.json`."""
    rows = [
        {
            "id": each.id,
            "label": each.label,
            "score": round(each.score, 4),
            **serialise_box(each.box),
            "embedding": None if each.embedding is None else each.embedding.astype(float).round(4).tolist(),
        }
        for each in objects
    ]
    return {"version": VERSION, "unit": "m" if metric else "arbitrary", "objects": rows}


def serialise_box(box: UprightBox) -> dict[str, Any]:
    """Return the box's `position`, `extent`, `yaw` and `orientation`, the xyzw quaternion of its `rotation`."""
    return {
        "position": box.centre.round(4).tolist(),
        "extent": box.extent.round(4).tolist(),
        "yaw": round(box.yaw, 4),
        "orientation": Rotation.from_matrix(box.rotation).as_quat().round(6).tolist(),
    }
