"""A changing scene on real frames: python -m benchmarks.revisits traces|drift RECORDING [--starts 0 60] [--step 1]

traces  the voxels of 8 cm that a simulated person leaves in the map of 30 frames from each start, with given poses
drift   the position error of a second visit (the odd frames) in the map of a first (the even frames, given poses)
"""

import argparse
from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy.spatial import KDTree

from benchmarks.moving_objects import CROSSINGS, FRAME_COUNT, draw_object
from scene4d.datamodules.indoor.recordings import open_recording
from scene4d.freeocc import Mapper
from scene4d.freeocc.mapping.gaussian_optimiser import AnchoredUpdate
from scene4d.freeocc.slam.given import GivenPoses
from scene4d.freeocc.slam.system import KeyframeSlam
from scene4d.geometry.se3 import make_pose_from_twist, transform_points

DRIFT_PER_FRAME = np.array([0.003, 0, 0, 0, np.radians(0.05), 0])  # a twist in the camera frame


def map_frames(frames, slam, **options):
    with Mapper(slam, update=AnchoredUpdate(steps=0), device="cpu", **options) as mapper:
        for frame in frames:
            mapper.add(frame)
        mapper.finish()
    return mapper


def count_trace_voxels(static_frames, crossing):
    """Count the voxels with Gaussians at the person's depth that are over 12 cm from all depth of `static_frames`."""
    frames = list(static_frames)
    left_fractions = np.linspace(crossing.first_left, crossing.last_left, len(crossing.frames))
    for index, left_fraction in zip(crossing.frames, left_fractions, strict=True):
        frames[index] = draw_object(frames[index], crossing, left_fraction)
    scene_map = map_frames(frames, GivenPoses()).map
    centres = scene_map.gaussians.compute_centres(scene_map.world_from_cameras)
    centres = centres[scene_map.gaussians.means[:, 2].numpy() < crossing.depth + 0.2]
    rays = static_frames[0].camera.compute_rays().numpy()[::4, ::4]
    static_points = [
        transform_points(frame.world_from_camera, (rays * depth[..., None])[depth > 0])
        for frame in static_frames
        if (depth := frame.depth[::4, ::4]).any()
    ]
    tree = KDTree(np.concatenate(static_points), balanced_tree=False)
    is_trace = np.isinf(tree.query(centres, distance_upper_bound=0.12)[0])
    return len(np.unique(np.floor(centres[is_trace] / 0.08), axis=0))


def measure_traces(recording, starts, step):
    crossings = {name: crossing for name, crossing in CROSSINGS.items() if crossing.frames}
    print(f"| First frame | {' | '.join(crossings)} |")
    for start in starts:
        frames = list(recording[start : start + FRAME_COUNT * step : step])
        counts = [str(count_trace_voxels(frames, crossing)) for crossing in crossings.values()]
        print(f"| {start} | {' | '.join(counts)} |", flush=True)


def add_drift(frames):
    """Return `frames` with poses that integrate their true motion plus `DRIFT_PER_FRAME`."""
    drifting = [frames[0]]
    for previous, frame in pairwise(frames):
        motion = np.linalg.solve(previous.world_from_camera, frame.world_from_camera)
        pose = drifting[-1].world_from_camera @ motion @ make_pose_from_twist(DRIFT_PER_FRAME)
        drifting.append(replace(frame, world_from_camera=pose))
    return drifting


def describe_errors(trajectory, frames):
    errors = [
        100 * np.linalg.norm(trajectory[frame.index][:3, 3] - frame.world_from_camera[:3, 3])
        for frame in frames
        if frame.index in trajectory
    ]
    rmse = np.sqrt(np.mean(np.square(errors)))
    return f"{len(errors)} of {len(frames)} frames, RMS {rmse:.1f} cm, at most {max(errors):.1f} cm"


def measure_drift(recording):
    first_map = map_frames(recording[::2], GivenPoses()).map
    frames = list(recording[1::2])
    drifting = add_drift(frames)
    print("drifting odometry:", describe_errors({each.index: each.world_from_camera for each in drifting}, frames))
    for name, visit, slam in (
        ("the same, corrected", drifting, GivenPoses()),
        ("default SLAM", frames, KeyframeSlam()),
    ):
        mapper = map_frames(visit, slam, scene_map=first_map, read_only=True)
        print(f"{name}:", describe_errors(mapper.trajectory(), frames), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["traces", "drift"])
    parser.add_argument("recording")
    parser.add_argument("--starts", type=int, nargs="+", default=[0])
    parser.add_argument("--step", type=int, default=1)
    arguments = parser.parse_args()
    recording = open_recording(arguments.recording, check=False)
    if arguments.job == "traces":
        measure_traces(recording, arguments.starts, arguments.step)
    else:
        measure_drift(recording)


if __name__ == "__main__":
    main()
