"""The message for a directory that is in no known format: what it holds, and what a recording would need."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from scene4d.datamodules.indoor.formats.directories import COLOUR_SUFFIXES, list_names

_MAX_LISTED_COUNT = 8
_MAX_SEARCHED_COUNT = 60  # subdirectories and files that are tried as recordings
_MAX_SEARCH_DEPTH = 3
_NOT_COLOUR_NAME = re.compile(r".*(depth|disp|conf|label|mask|seg|instance|normal).*", re.IGNORECASE)
_MISSING_PARTS = {  # by a name that belongs to a format
    r"depth\.txt|groundtruth\.txt|associations?\.txt": "For the TUM layout, rgb.txt is missing.",
    r"traj\.txt": "For Replica, results/frameN.jpg is missing.",
    r"mav0|imu0|cam[01]": "For EuRoC, cam0/data.csv is missing.",
    r"oxts|velodyne_points|image_0[13]": "For KITTI raw, image_02/ or image_00/ is missing.",
    r"velodyne|times\.txt|image_[13]": "For KITTI odometry, image_2/ or image_0/ is missing.",
    r"camera_matrix\.csv|odometry\.csv": "Stray Scanner's layout needs rgb.mp4, odometry.csv and camera_matrix.csv.",
    r"rgbd": "For Record3D, the file metadata is missing.",
    r"lowres_.*": "For ARKitScenes, lowres_wide/ or vga_wide/ is missing.",
    r".*_(rgb|depth|calib)": "An RTAB-Map export needs NAME_rgb/ and NAME_calib/.",
    r".*\.db": "If that is an RTAB-Map database, export it with `rtabmap-export --images --poses_camera`.",
    r"sparse|points3d\.(bin|txt)": "A COLMAP model needs cameras.bin and images.bin, or both as .txt.",
    r".*\.(depth\.png|pose\.txt)": "For 7-Scenes or 3DMatch, frame-N.color.png is missing.",
    r".*\.(zip|tar|tgz|gz)": "Unpack the archives first.",
}


def describe_unrecognised_directory(directory: Path, is_recording: Callable[[Path], bool]) -> str:
    names = sorted(list_names(directory))
    if not names:
        return f"{directory} holds no recording: it is empty."
    sentences = [f"{directory} holds no recording in a known format.", f"Found: {_describe_entries(directory, names)}."]
    if recordings := _find_recordings(directory, is_recording):
        sentences.append(f"Set input= to a recording in it: {_join_items([str(path) for path in recordings])}.")
    hints = [
        hint
        for pattern, hint in _MISSING_PARTS.items()
        if any(map(re.compile(pattern, re.IGNORECASE).fullmatch, names))
    ]
    if not (hints or recordings):
        hints = [
            "Missing: colour images with a number in their names, in the directory itself or in color/, rgb/ or "
            "images/. Beside those may be depth/, K.txt and poses.txt."
        ]
    return " ".join([*sentences, *hints])


def _describe_entries(directory: Path, names: list[str]) -> str:
    items: list[str] = []
    file_names = []
    for name in names:
        if not (directory / name).is_dir():
            file_names.append(name)
        elif len(items) < _MAX_LISTED_COUNT:
            items.append(f"{name}/ ({_join_items(_summarise_names(list_names(directory / name)), 3) or 'empty'})")
        else:
            items.append(f"{name}/")
    return _join_items([*items, *_summarise_names(file_names)])


def _summarise_names(names: list[str]) -> list[str]:
    """Return the names, with those of one suffix counted if there are many."""
    counts = Counter(Path(name).suffix.lower() for name in names)
    summaries = [f"{count} {suffix or 'other'} files" for suffix, count in counts.most_common() if count > 3 and suffix]
    return summaries + sorted(name for name in names if counts[Path(name).suffix.lower()] <= 3 or "." not in name)


def _join_items(items: list[str], max_count: int = _MAX_LISTED_COUNT) -> str:
    return ", ".join(items[:max_count]) + (f" and {len(items) - max_count} more" if len(items) > max_count else "")


def _find_recordings(directory: Path, is_recording: Callable[[Path], bool]) -> list[Path]:
    """Search breadth first, and return the recordings of the first level that has any."""
    parents = [directory]
    for _ in range(_MAX_SEARCH_DEPTH):
        children = [
            parent / name
            for parent in parents
            for name in sorted(list_names(parent))
            if not (name.lower().endswith((*COLOUR_SUFFIXES, ".json", ".txt")) or _NOT_COLOUR_NAME.fullmatch(name))
        ][:_MAX_SEARCHED_COUNT]
        if recordings := [child for child in children if is_recording(child)]:
            return recordings
        parents = children
    return []
