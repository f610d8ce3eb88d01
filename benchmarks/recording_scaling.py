"""Measure how the time and the memory to open a recording grow with its length, in each format.

python -m benchmarks.recording_scaling [FRAME_COUNT]

The recordings are generated, with FRAME_COUNT frames (by default 1,000) and ten times as many. Their images are tiny,
since opening decodes the same few whatever the length. It needs Linux.
"""

import gc
import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from scene4d.datamodules.generated.room import Room
from scene4d.datamodules.indoor.recordings import open_recording
from tests.support import recording_formats as writers
from tests.support.recordings import BagBuilder


def write_cut_off_mcap(directory, frames):
    bag = BagBuilder("mcap")
    bag.add_camera_info("/color/camera_info", "camera", frames[0].camera)
    for frame in frames:
        bag.add_image("/color/image", "camera", 1 + frame.index, frame.image, "rgb8")
        bag.add_image("/depth/image", "camera", 1 + frame.index, frame.depth, "32FC1")
    path = bag.write(directory / "bag")
    path.write_bytes(path.read_bytes()[:-10])
    return path


WRITERS = {
    "7-Scenes, 3DMatch": writers.write_3dmatch,
    "Open3D": writers.write_open3d,
    "ICL-NUIM": writers.write_icl_nuim,
    "K.txt, poses.txt": writers.write_matrix_table,
    "ScanNet .sens": writers.write_sens,
    "EuRoC": writers.write_euroc,
    "KITTI odometry": writers.write_kitti_odometry,
    "Stray Scanner": writers.write_stray_scanner,
    "Record3D": writers.write_r3d,
    "ARKitScenes": writers.write_arkit_scenes,
    "nerfstudio": writers.write_nerfstudio,
    "COLMAP": writers.write_colmap,
    "RTAB-Map": writers.write_rtabmap,
    "cut-off MCAP": write_cut_off_mcap,
}


def read_memory_mb(key):
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure_opening(path):
    """Return the frame count, the CPU seconds and the growth of the peak resident memory in MB."""
    gc.freeze()
    start_memory = read_memory_mb("VmRSS")
    start_time = time.process_time()
    recording = open_recording(path, check=False)
    return len(recording), time.process_time() - start_time, read_memory_mb("VmHWM") - start_memory


def run_in_child(function, *arguments):
    """Run in a fork, so that no memory that an earlier step has freed hides the growth."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        return executor.submit(function, *arguments).result()


def write_recording(name, directory, frame_count):
    frame = Room(seed=0, frames=2, width=16)[0]
    return WRITERS[name](directory, [replace(frame, index=index) for index in range(frame_count)])


def main(frame_count=1000):
    print(f"| Format | {frame_count:,} frames | {10 * frame_count:,} frames |\n|---|---|---|")
    for name in WRITERS:
        cells = []
        with tempfile.TemporaryDirectory() as directory:
            open_recording(write_recording(name, Path(directory), 2), check=False)  # imports and compiles
        for count in (frame_count, 10 * frame_count):
            with tempfile.TemporaryDirectory() as directory:
                path = run_in_child(write_recording, name, Path(directory), count)
                opened_count, seconds, memory = run_in_child(measure_opening, path)
            assert opened_count == count, f"{name}: {opened_count} of {count} frames were opened"
            cells.append(f"{seconds:.2f} s, {memory:.0f} MB")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
