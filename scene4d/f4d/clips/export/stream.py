"""One JSON file per window, for a program that follows a run in progress."""

import json
import os
from pathlib import Path

from scene4d.f4d.clips.clip import PredictedClip
from scene4d.io.files import write_text
from scene4d.io.submission import make_box_records

VERSION = 1


def write_stream_file(segment: PredictedClip, directory: Path, min_score: float) -> None:
    """Write one window's new timestamps atomically, with the path of the window that holds their dense outputs."""
    timeline = segment.timeline
    timestamps = []
    for index, frame in enumerate(timeline.frames.tolist()):
        entry = {
            "frame": frame,
            "row": int(timeline.row[index]),
            "times": (segment.start_us / 1e6 + timeline.times[index]).tolist(),
            "world_from_camera": timeline.world_from_camera[index].tolist(),
            "depth_scale": float(timeline.scale[index]),
        }
        if segment.has_output("boxes"):
            boxes = segment.read_world_detections(index, min_score)
            entry["boxes"] = make_box_records(f"{segment.name}/{frame}", boxes, "detection", segment.spec)
        timestamps.append(entry)
    window_path = segment.windows[0].path
    content = {
        "version": VERSION,
        "window": os.path.relpath(window_path, directory),
        "cameras": segment.camera_names,
        "timestamps": timestamps,
    }
    write_text(directory / f"{window_path.stem}.json", json.dumps(content) + "\n")
