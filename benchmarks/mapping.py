"""FreeOcc's speed, size and agreement: python -m benchmarks.mapping JOB RECORDING... [key=value ...]

  speed       frames per second, from opening the recording to the final occupancy. The first run, which compiles, is
              validated, and the later ones must reproduce it. On a GPU, one more run segments every keyframe, as
              semantics.novelty=0 does. Without semantics and on the CPU, Open3D's dense SLAM also runs if installed
  query       seconds per new text on a loaded map; RECORDING is then the map's directory
  rooms       time and memory for several generated rooms on one trajectory; RECORDING is then their number
  laps        the size of the saved map after one lap and after ten, every second one reversed
  agreement   IoU of the occupancy from estimated poses with that from the recording's, after a rigid fit of the depth

RECORDING may be `room`: 20 seconds at 30 Hz and 640 x 480, which are written to the cache directory first. The settings
are those of `scene4d map`. Networks that have not been downloaded get random weights, and the output says so.
"""

import argparse
import dataclasses
import importlib.util
import multiprocessing
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.freeocc.checks import require, validate_map
from benchmarks.freeocc.networks import substitute_random_networks
from benchmarks.freeocc.open3d_slam import run_open3d_slam
from benchmarks.freeocc.profiling import profile_stages
from benchmarks.freeocc.recordings import cache_recording
from benchmarks.freeocc.storey import Storey
from scene4d.datamodules.generated.room import Room
from scene4d.datamodules.indoor.recordings import open_recording
from scene4d.experiments.config.composition import compose_jobs
from scene4d.experiments.indoor.factory import build_mapper, build_semantics
from scene4d.freeocc.evaluation import compute_tracking_metrics
from scene4d.freeocc.projection.projector import grid_around, project
from scene4d.freeocc.query import MapIndex
from scene4d.freeocc.storage import load_map, save_map
from scene4d.geometry.alignment import fit_umeyama
from scene4d.geometry.se3 import transform_points
from scene4d.io.occupancy import OCCUPIED
from scene4d.utils.devices import resolve_device
from scene4d.utils.threads import CORE_COUNT


class Pipeline:
    """The config of `scene4d map` with `overrides`, and its semantics, which are loaded once."""

    def __init__(self, overrides):
        self.config = compose_jobs("map", ["input=unused", *overrides])[0].command_config
        semantics_config, is_random = substitute_random_networks(self.config.semantics)
        start = time.perf_counter()
        self.semantics = build_semantics(semantics_config, resolve_device(self.config.device), generated=False)
        if self.semantics:
            weights = f"{'RANDOM' if is_random else 'real'} weights and {len(self.semantics.language.embeddings)} words"
            print(f"{type(self.semantics).__name__} with {weights} loaded in {time.perf_counter() - start:.1f} s")

    def map_frames(self, frames):
        """Return the finished mapper of `frames`."""
        config = self.config
        with build_mapper(config, self.semantics, config.device, voxel_size=config.voxel_size) as mapper:
            for frame in frames:
                mapper.add(frame)
            mapper.finish()
        return mapper


class TimedRun(NamedTuple):
    recording: Any
    mapper: Any
    occupancy: Any
    wall_seconds: float
    cpu_seconds: float


def resolve_recording_path(source):
    return cache_recording("room", Room(frames=600, width=640)) if source == "room" else source


def time_run(path, pipeline):
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    recording = open_recording(path, check=False)
    mapper = pipeline.map_frames(recording)
    occupancy = mapper.occupancy()
    return TimedRun(recording, mapper, occupancy, time.perf_counter() - wall_start, time.process_time() - cpu_start)


def measure_agreement(source, overrides):
    recording = open_recording(resolve_recording_path(source))
    estimated_map = Pipeline(["semantics=none", *overrides]).map_frames(recording).map
    reference_map = Pipeline(["semantics=none", *overrides, "slam=given"]).map_frames(recording).map
    point_pairs = [
        [transform_points(pose, keyframe.sample_points()) for pose in (keyframe.world_from_camera, reference_pose)]
        for keyframe in estimated_map.keyframes
        if (reference_pose := recording.poses.get(keyframe.index)) is not None
    ]
    reference_from_estimated = fit_umeyama(*torch.from_numpy(np.concatenate(point_pairs, 1)), with_scale=False)
    grid = grid_around(reference_map.extent(), 0.08, margin=10)
    estimated = project(estimated_map.transform(reference_from_estimated), grid).state == OCCUPIED
    reference = project(reference_map, grid).state == OCCUPIED
    iou = (estimated & reference).sum() / (estimated | reference).sum()
    print(f"IoU {iou:.3f}; {estimated.sum()} and {reference.sum()} voxels")


def measure_laps(source, overrides):
    lap = list(open_recording(resolve_recording_path(source)))
    pipeline = Pipeline(overrides)
    for lap_count in (1, 10):
        frames = (frame for lap_index in range(lap_count) for frame in lap[:: -1 if lap_index % 2 else 1])
        frames = (dataclasses.replace(frame, index=index, time=index) for index, frame in enumerate(frames))
        scene_map = pipeline.map_frames(frames).map
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "map.safetensors")
            save_map(path, scene_map)
            megabytes = path.stat().st_size / 1e6
        print(
            f"{lap_count} laps: {megabytes:.0f} MB, {len(scene_map.keyframes)} keyframes, "
            f"{len(scene_map.gaussians)} Gaussians"
        )


def measure_speed(source, pipeline, run_count=3, profile=False):
    path = resolve_recording_path(source)
    first = time_run(path, pipeline)
    frame_count = len(first.recording)
    is_cuda = first.mapper.device.type == "cuda"
    mode = pipeline.config.mode
    print(
        f"{Path(source).name}, mode={mode}, {CORE_COUNT} cores, {torch.cuda.get_device_name() if is_cuda else 'no GPU'}"
    )
    print(f"  {validate_map(first.recording, first.mapper, first.occupancy)}")
    print(f"  first run, with compilation: {first.wall_seconds:.1f} s, {frame_count / first.wall_seconds:.1f} frames/s")

    expected_poses = list(first.mapper.trajectory().values())
    wall_times = []
    cpu_times = []
    for _ in range(run_count):
        run = time_run(path, pipeline)
        require(np.array_equal(expected_poses, list(run.mapper.trajectory().values())), "two runs gave different poses")
        mismatch = (run.occupancy.state != first.occupancy.state).sum() / (first.occupancy.state == OCCUPIED).sum()
        require(mismatch <= (0.001 if is_cuda else 0), f"{mismatch:.2%} of two runs' voxels differ")
        wall_times.append(run.wall_seconds)
        cpu_times.append(run.cpu_seconds)
    wall_seconds = statistics.median(wall_times)
    rates = ", ".join(f"{frame_count / seconds:.1f}" for seconds in wall_times)
    keyframes = first.mapper.map.keyframes
    segmented_count = sum(keyframe.segments is not None for keyframe in keyframes)
    print(
        f"  {frame_count / wall_seconds:.1f} frames/s (median of {rates}), "
        f"{len(keyframes)} keyframes kept, {segmented_count} of them segmented, "
        f"{statistics.median(cpu_times) / wall_seconds:.1f} cores busy"
    )
    if is_cuda and pipeline.semantics:
        measure_fully_segmented_speed(path, pipeline)
    if profile:
        with profile_stages():
            print(f"  profile of a run of {time_run(path, pipeline).wall_seconds:.2f} s")
    if not is_cuda and not pipeline.semantics and mode == "rgbd":
        compare_with_open3d(path, wall_seconds)


def measure_fully_segmented_speed(path, pipeline):
    with patch.object(pipeline.semantics, "novelty", 0):
        run = time_run(path, pipeline)
    keyframes = run.mapper.map.keyframes
    require(all(keyframe.segments is not None for keyframe in keyframes), "a keyframe was not segmented")
    print(f"  {len(run.recording) / run.wall_seconds:.1f} frames/s with all {len(keyframes)} keyframes segmented")


def compare_with_open3d(path, scene4d_seconds):
    if not importlib.util.find_spec("open3d"):
        print("  Open3D is not installed")
        return
    run_open3d_slam(open_recording(path)[:3])  # warm-up
    start = time.perf_counter()
    recording = open_recording(path, check=False)
    poses = run_open3d_slam(recording)
    seconds = time.perf_counter() - start
    ate_cm = compute_tracking_metrics(poses, recording.poses, len(recording)).get("trajectory/ate_rigid_cm", np.nan)
    print(
        f"  Open3D: {len(recording) / seconds:.1f} frames/s, ATE {ate_cm:.1f} cm; "
        f"scene4d is {seconds / scene4d_seconds:.1f}x as fast"
    )


def measure_rooms(room_count, overrides):
    """Run in a new process, so that the peak memory is that of this trajectory alone."""
    path = cache_recording(f"rooms-{room_count}", Storey(int(room_count)))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        executor.submit(_map_storey, path, overrides).result()


def _map_storey(path, overrides):
    pipeline = Pipeline(overrides)
    pipeline.map_frames(open_recording(path)[:40]).occupancy()
    baseline_gigabytes = _get_peak_gigabytes()
    recording, mapper, occupancy, wall_seconds, cpu_seconds = time_run(path, pipeline)
    memory = f"peak {_get_peak_gigabytes():.2f} GB ({baseline_gigabytes:.2f} after mapping 40 frames)"
    if mapper.device.type == "cuda":
        memory += f", {torch.cuda.max_memory_allocated() / 1e9:.1f} GB on the GPU"
    print(
        f"{path.name}: {validate_map(recording, mapper, occupancy)}\n"
        f"  {wall_seconds:.1f} s, {len(recording) / wall_seconds:.1f} frames/s, "
        f"{1e3 * cpu_seconds / len(recording):.1f} ms of CPU a frame; "
        f"{len(mapper.map.keyframes)} keyframes, {len(mapper.map.gaussians):,} Gaussians; {memory}",
        flush=True,
    )


def _get_peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def measure_queries(map_path, _):
    index = MapIndex(load_map(map_path, "cpu"))
    durations = []
    for text in ("to load the encoder", "red chair", "fruit basket", "blue carpet", "coffee mug", "an elephant"):
        start = time.perf_counter()
        instances = index.find(text)
        durations.append(time.perf_counter() - start)
    require(not instances and index.find("floor"), "a room must have a floor and no elephant")
    print(f"first text {durations[0]:.2f} s, then a median of {1000 * np.median(durations[1:]):.0f} ms")


def main():
    jobs = {"query": measure_queries, "rooms": measure_rooms, "laps": measure_laps, "agreement": measure_agreement}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["speed", *jobs])
    parser.add_argument("inputs", nargs="+", metavar="RECORDING|key=value")
    parser.add_argument("--runs", type=int, default=3, help="speed: timed runs after the first")
    parser.add_argument("--profile", action="store_true", help="speed: one more run, timed stage by stage")
    arguments = parser.parse_intermixed_args()
    overrides = [each for each in arguments.inputs if "=" in each]
    sources = [each for each in arguments.inputs if "=" not in each]
    if arguments.job == "speed":
        pipeline = Pipeline(overrides)
        for source in sources:
            measure_speed(source, pipeline, max(arguments.runs, 1), arguments.profile)
    else:
        for source in sources:
            jobs[arguments.job](source, overrides)


if __name__ == "__main__":
    main()
