"""Start-up time and worker memory with generated tables the size of nuScenes trainval. Linux only.

    python -m benchmarks.nuscenes_index DIR

DIR receives about 3 GB of tables and index, and keeps the tables for the next run.
"""

import multiprocessing
import os
import resource
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.nuscenes_tables import TableWriter
from scene4d.datamodules.driving.nuscenes.classes import get_split_scene_names
from scene4d.datamodules.driving.nuscenes.source import NuScenes

_FRAME_STRIDE = 21


def read_private_megabytes():
    """Return the memory that no other process can share. The mapped index belongs to the page cache."""
    fields = dict(line.split(":") for line in Path("/proc/self/smaps_rollup").read_text().splitlines()[1:])
    return int(fields["Private_Dirty"].split()[0]) / 1024


def measure_start_up(root):
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    source = NuScenes(root, "trainval", sweeps=True)
    durations = f"{time.perf_counter() - wall_start:.2f} s ({time.process_time() - cpu_start:.2f} s of CPU)"
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    counts = f"{source.protocol['keyframes']} samples, {len(source.index['boxes'])} boxes"
    return f"{durations}, peak {peak_megabytes:.0f} MB; {counts}"


def measure_worker_memory(source):
    """Read poses and boxes throughout the split, as an epoch would."""
    torch.set_num_threads(1)
    for clip, clip_info in enumerate(source.clips):
        for frame in range(0, len(clip_info.times_us), _FRAME_STRIDE):
            source.frame(clip, frame)
            source.boxes(clip, frame)
    return read_private_megabytes()


def run_in_process(start_method, function, argument):
    with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as pool:
        return pool.submit(function, argument).result()


def main():
    directory = Path(sys.argv[1])
    root = directory / "nuscenes"
    os.environ["XDG_CACHE_HOME"] = str(directory / "cache")
    if not root.exists():
        writer = TableWriter(root, "v1.0-trainval", sample_count=40, object_count=35)
        writer.write_tables(get_split_scene_names("trainval"))
    shutil.rmtree(directory / "cache/scene4d/indexes", ignore_errors=True)
    print("first start: ", run_in_process("spawn", measure_start_up, root))
    print("second start:", run_in_process("spawn", measure_start_up, root))
    os.sync()  # pages that wait to be written count as dirty
    source = NuScenes(root, "trainval", sweeps=True)
    print(f"a forked worker adds {run_in_process('fork', measure_worker_memory, source):.0f} MB")


if __name__ == "__main__":
    main()
