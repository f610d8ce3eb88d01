"""Generated recordings as files, so that they are decoded as real ones are."""

import tempfile
from pathlib import Path

import cv2
import numpy as np

from scene4d.io.files import get_cache_directory


def write_scannet_recording(directory, frames):
    """Write `frames` in ScanNet's export layout, and return `directory`."""
    for name in ("color", "depth", "pose", "intrinsic"):
        (directory / name).mkdir(parents=True)
    for index, frame in enumerate(frames):
        cv2.imwrite(str(directory / f"color/{index}.jpg"), frame.image[..., ::-1])
        cv2.imwrite(str(directory / f"depth/{index}.png"), np.rint(frame.depth * 1000).astype(np.uint16))
        np.savetxt(directory / f"pose/{index}.txt", frame.world_from_camera)
    np.savetxt(directory / "intrinsic/intrinsic_color.txt", frame.camera.compute_matrix().numpy())
    return directory


def cache_recording(name, frames):
    """Return the directory of the recording `name` in the cache directory, after writing `frames` if it is absent."""
    directory = get_cache_directory() / "recordings" / name
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        write_scannet_recording(Path(tempfile.mkdtemp(dir=directory.parent)), frames).rename(directory)
    return directory
