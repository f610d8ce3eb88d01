"""SLAM alone: python -m benchmarks.slam RECORDING... [--mode mono] [--steps 1 -1 2] [--peer] [key=value ...]

RECORDING is a path, or room:SEED for a generated room. A step of -1 reverses the frames, and 2 takes every second
one. The keys are those of `scene4d map`, such as slam.loop_closure=false. Frames are decoded beforehand, and a warm-up
run compiles the kernels. --peer also times one local bundle adjustment against gtsam, which must be installed.
"""

import argparse
import time
from contextlib import suppress
from dataclasses import replace

import cv2
import numpy as np

from scene4d.datamodules.generated.room import Room
from scene4d.datamodules.indoor.recordings import open_recording
from scene4d.experiments.config.composition import compose_jobs
from scene4d.experiments.config.instantiate import instantiate_target
from scene4d.freeocc.evaluation import compute_tracking_metrics
from scene4d.freeocc.slam.bundle_adjustment import run_bundle_adjustment
from scene4d.utils.errors import UserError


def run_slam(frames, config):
    """Return the finished back end and its keyframes."""
    slam = instantiate_target(config["slam"], mode=config["mode"])
    updates = [*map(slam.track, frames), slam.finish()]
    return slam, [keyframe for update in updates for keyframe in update.keyframes]


def compress_frame(frame, jpeg_quality):
    """Encode the image as a JPEG again, and round the depth to millimetres."""
    _, data = cv2.imencode(".jpg", frame.image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, jpeg_quality])
    depth = None if frame.depth is None else frame.depth.round(3)
    return replace(frame, image=cv2.imdecode(data, cv2.IMREAD_COLOR_RGB), depth=depth)


def describe_depth_error(keyframes, frames, scale):
    """Compare the keyframes' depth, times `scale`, with the sensor's."""
    keyframes = [keyframe for keyframe in keyframes if frames[keyframe.index].depth is not None]
    if not keyframes:
        return ""
    estimated = np.array([keyframe.depth[::4, ::4] for keyframe in keyframes])
    ground_truth = np.array([frames[keyframe.index].depth[::4, ::4] for keyframe in keyframes])
    is_valid = (estimated > 0) & (ground_truth > 0)
    abs_rel = np.abs(scale * estimated[is_valid] / ground_truth[is_valid] - 1).mean()
    return f", AbsRel {abs_rel:.3f} on {(estimated > 0).mean():.0%} of pixels"


def benchmark_sequence(name, frames, config):
    """Print accuracy and speed. Return the back end, or None if it rejected the frames."""
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    try:
        slam, keyframes = run_slam(frames, config)
    except UserError as error:
        print(f"{name}: {error}")
        return None
    frame_rate = len(frames) / (time.perf_counter() - wall_start)
    cpu_ms_per_frame = 1e3 * (time.process_time() - cpu_start) / len(frames)
    trajectory = slam.trajectory()
    reference = {frame.index: frame.world_from_camera for frame in frames if frame.world_from_camera is not None}
    metrics = compute_tracking_metrics(trajectory, reference, len(frames))
    summary = f"{name}: {len(trajectory)}/{len(frames)} frames"
    if reference:
        alignment, metric_name = ("rigid", "ate_rigid_cm") if slam.metric else ("Sim(3)", "ate_cm")
        summary += f", {alignment} ATE {metrics[f'trajectory/{metric_name}']:.2f} cm"
        positions = np.array([pose[:3, 3] for pose in reference.values()])
        summary += f" on a path of {np.linalg.norm(np.diff(positions, axis=0), axis=1).sum():.1f} m"
    if config["mode"] == "mono" and (reference or slam.metric):
        summary += describe_depth_error(keyframes, frames, 1 if slam.metric else metrics["trajectory/scale"])
    counts = ", ".join(f"{key} {value}" for key, value in slam.protocol.items() if isinstance(value, int))
    print(f"{summary}; {counts}; {frame_rate:.1f} frames/s, {cpu_ms_per_frame:.1f} ms of CPU time per frame")
    return slam


def build_gtsam_problem(gtsam, window):
    """Return the factor graph and initial values of the window's own points, without the ICP terms."""
    fx, fy, cx, cy = window[0].pyramid.intrinsics
    calibration = gtsam.Cal3_S2(fx, fy, 0, cx, cy)
    make_isotropic_noise = gtsam.noiseModel.Isotropic.Sigma
    cauchy_kernel = gtsam.noiseModel.mEstimator.Cauchy.Create(2)
    pixel_noise = gtsam.noiseModel.Robust.Create(cauchy_kernel, make_isotropic_noise(2, 1))
    graph = gtsam.NonlinearFactorGraph()
    values = gtsam.Values()
    connected_keyframes = dict.fromkeys(other for keyframe in window for other in keyframe.covisibility_edges)
    pose_keys = {keyframe: key for key, keyframe in enumerate(connected_keyframes)}
    for keyframe, key in pose_keys.items():
        pose = gtsam.Pose3(np.linalg.inv(keyframe.camera_from_world))
        values.insert(key, pose)
        graph.add(gtsam.PriorFactorPose3(key, pose, make_isotropic_noise(6, 1 if keyframe in window[1:] else 1e-6)))
    for keyframe in window:
        world_from_camera = values.atPose3(pose_keys[keyframe])
        pixels = keyframe.pyramid.project_rays(keyframe.points.coordinates)
        positions = keyframe.points.compute_positions()
        for index in np.flatnonzero(keyframe.points.is_converged):
            point_key = values.size()
            position = world_from_camera.transformFrom(positions[index])
            values.insert(point_key, position)
            graph.add(gtsam.PriorFactorPoint3(point_key, position, make_isotropic_noise(3, 0.02)))
            edges = keyframe.covisibility_edges.items()
            observations = [(target, matches[index, :2]) for target, matches in edges if matches[index, 2]]
            for target, pixel in [(keyframe, pixels[index]), *observations]:
                arguments = (pixel.astype(float), pixel_noise, pose_keys[target], point_key, calibration)
                graph.add(gtsam.GenericProjectionFactorCal3_S2(*arguments))
    return graph, values


def compare_with_gtsam(window):
    """Time one Gauss-Newton step of the local bundle adjustment, here and in gtsam."""
    import gtsam

    start = time.perf_counter()
    run_bundle_adjustment(window, 1, fixed_keyframe=window[0])
    adjusted = time.perf_counter()
    graph, values = build_gtsam_problem(gtsam, window)
    built = time.perf_counter()
    gtsam.GaussNewtonOptimizer(graph, values).iterate()
    own_ms, build_ms, solve_ms = 1e3 * np.diff([start, adjusted, built, time.perf_counter()])
    print(f"  local bundle adjustment: {own_ms:.1f} ms; gtsam {build_ms:.1f} ms to build, {solve_ms:.1f} ms to solve")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recordings_and_overrides", nargs="+")
    parser.add_argument("--mode", default="rgbd")
    parser.add_argument("--steps", type=int, nargs="+", default=[1])
    parser.add_argument("--jpeg-quality", type=int, help="encode the images again, and round depth to millimetres")
    parser.add_argument("--peer", action="store_true")
    arguments = parser.parse_intermixed_args()
    overrides = [argument for argument in arguments.recordings_and_overrides if "=" in argument]
    names = [argument for argument in arguments.recordings_and_overrides if "=" not in argument]
    config = compose_jobs("map", ["input=unused", f"mode={arguments.mode}", *overrides])[0].config
    with suppress(UserError):
        run_slam(list(Room(3, frames=80, width=224))[:20], config)
    for name in names:
        recording = list(Room(int(name.removeprefix("room:"))) if name.startswith("room:") else open_recording(name))
        if arguments.jpeg_quality:
            recording = [compress_frame(frame, arguments.jpeg_quality) for frame in recording]
        for step in arguments.steps:
            frames = [replace(frame, index=index) for index, frame in enumerate(recording[::step])]
            slam = benchmark_sequence(f"{name}, step {step}", frames, config)
            if slam and arguments.peer:
                compare_with_gtsam(slam.graph.keyframes[-slam.graph.window_size :])


if __name__ == "__main__":
    main()
