"""CPU time and memory to open a generated split of each dataset, at two sizes a factor of ten apart. Linux only.

    python -m benchmarks.dataset_scaling DIR [NAME ...]

One clip of the dataset's usual length is written, and the others link to it. Opening reads no sensor data.
"""

import multiprocessing
import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

from benchmarks.nuscenes_tables import TableWriter
from scene4d.datamodules.driving.argoverse.source import Argoverse2
from scene4d.datamodules.driving.ddad.source import Ddad
from scene4d.datamodules.driving.folder.source import RigFolder
from scene4d.datamodules.driving.lyft import Lyft
from scene4d.datamodules.driving.supervisely.source import SuperviselyEpisodes
from tests.support import dataset_files, rig_files


def link_clips(clip_directory, clip_count):
    for index in range(1, clip_count):
        path = clip_directory.with_name(f"copy{index}")
        if not path.exists():
            path.symlink_to(clip_directory)


def grow_argoverse(root, clip_count):
    if not root.exists():
        dataset_files.write_argoverse(root, sweeps=156)
    link_clips(root / "val/log", clip_count)
    return partial(Argoverse2, root, "val")


def grow_ddad(root, clip_count):
    if not root.exists():
        dataset_files.write_ddad(root, {"scene": range(6)}, samples=100)
    link_clips(root / "scene", clip_count)
    dataset_files.write_ddad_splits(root, ["scene", *(f"copy{index}" for index in range(1, clip_count))])
    return partial(Ddad, root, "val")


def grow_lyft(root, clip_count):
    """The tables also have sweeps and radar records, which Lyft's lack."""
    root /= str(clip_count)
    if not root.exists():
        TableWriter(root, "train_data", sample_count=126, object_count=28).write_tables(map(str, range(clip_count)))
    return partial(Lyft, root, "trainval")


def grow_supervisely(root, clip_count):
    if not root.exists():
        dataset_files.write_supervisely(root, frames=125)
    link_clips(root / "episode", clip_count)
    return partial(SuperviselyEpisodes, root, "all")


def grow_folder(root, clip_count):
    if not root.exists():
        rig_files.write_rig(root, cameras=6, frames=200)
    link_clips(root / rig_files.CLIP_PATH, clip_count)
    return partial(RigFolder, root, "val")


# The function that writes a split, and the smaller number of clips.
DATASETS = {
    "argoverse2": (grow_argoverse, 700),
    "ddad": (grow_ddad, 150),
    "supervisely": (grow_supervisely, 10),
    "folder": (grow_folder, 20),
    "lyft": (grow_lyft, 18),
}


def measure_opening(open_source):
    torch.set_num_threads(1)
    start_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    start_time = time.process_time()
    source = open_source()
    duration = time.process_time() - start_time
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024 - start_megabytes
    frame_count = sum(len(clip.times_us) for clip in source.clips)
    return f"{len(source.clips)} clips, {frame_count} frames: {duration:.1f} s of CPU, peak memory +{megabytes:.0f} MB"


def main():
    directory = Path(sys.argv[1]).resolve()
    os.environ["XDG_CACHE_HOME"] = str(directory / f"cache-{time.time_ns()}")
    for name in sys.argv[2:] or DATASETS:
        grow_dataset, clip_count = DATASETS[name]
        for factor in (1, 10):
            open_source = grow_dataset(directory / name, factor * clip_count)
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                print(name, pool.submit(measure_opening, open_source).result(), flush=True)


if __name__ == "__main__":
    main()
