"""ATE by assembly method on real trajectories with seeded noise, and the pose graph's run time.

SCENE4D_TEST_DATA=DIR python -m benchmarks.assembly
"""

import os
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.window_data import Noise, assemble_windows, generate_windows, make_winding_road, read_real_trajectories
from scene4d.f4d.clips.assembly import ASSEMBLY_METHODS
from scene4d.geometry.pose_graph import PoseGraphEdges, PositionPriors, solve_pose_graph
from scene4d.metrics.trajectory import trajectory_scores

SEED_COUNT = 10
OVERLAP = 5
PAPER_MOTION_WEIGHT = 30.0
POSE_NOISE = Noise(jitter_m=0.03, jitter_deg=0.05, drift=0.01, drift_deg=0.05)
FULL_NOISE = replace(POSE_NOISE, shared_scale=0.01, depth_scale=0.02, pixel_depth=0.03, sky_scale=0.3)
NOISE_CASES = {
    "none": Noise(),
    "all": FULL_NOISE,
    "poses only": POSE_NOISE,
    "all but depth scale": replace(FULL_NOISE, depth_scale=0),
    "all but shared scale": replace(FULL_NOISE, shared_scale=0),
}
COLUMNS = {method: (method, None) for method in ASSEMBLY_METHODS}
COLUMNS["pose_graph_motion (30)"] = ("pose_graph_motion", PAPER_MOTION_WEIGHT)


def print_accuracy(data_directory: Path) -> None:
    trajectories = read_real_trajectories(data_directory)
    print(f"Mean ATE in cm over {SEED_COUNT} seeds; all = {FULL_NOISE}\n")
    print("| Noise | Drive |", " | ".join(COLUMNS), "|")
    for case, noise in NOISE_CASES.items():
        for name, (times, poses, window_length) in trajectories.items():
            errors_cm = np.zeros((1 if case == "none" else SEED_COUNT, len(COLUMNS)))
            for seed in range(len(errors_cm)):
                windows, depth_maps, ground_truth = generate_windows(times, poses, window_length, OVERLAP, noise, seed)
                for column, (method, motion_weight) in enumerate(COLUMNS.values()):
                    predicted = assemble_windows(method, windows, depth_maps, motion_weight).world_from_camera
                    errors_cm[seed, column] = trajectory_scores(predicted, ground_truth)["trajectory/ate_cm"]
            print(f"| {case} | {name} |", " | ".join(f"{error:.1f}" for error in errors_cm.mean(0)), "|")


def print_run_time(pose_count: int) -> None:
    times, poses = make_winding_road(pose_count)
    windows, depth_maps, ground_truth = generate_windows(times, poses, 48, OVERLAP, POSE_NOISE)
    edges = [
        PoseGraphEdges.from_window(torch.arange(window.start, window.stop), window.world_from_camera[:, 0])
        for window in windows
    ]
    initial_poses = assemble_windows("stitch", windows, depth_maps).world_from_camera[:, 0]
    gnss_priors = PositionPriors(times[::10], ground_truth[::10, 0, :3, 3], torch.ones(len(times[::10]), 3))
    for name, priors in {"motion prior": None, "motion prior and GNSS": gnss_priors}.items():
        start_time = time.perf_counter()
        start_cpu_time = time.process_time()
        solve_pose_graph(initial_poses, times, PoseGraphEdges.cat(edges), PAPER_MOTION_WEIGHT, position_priors=priors)
        duration = time.perf_counter() - start_time
        cpu_duration = time.process_time() - start_cpu_time
        print(f"{pose_count} poses, {name}: {duration:.2f} s ({cpu_duration:.2f} s of CPU)")


if __name__ == "__main__":
    print_accuracy(Path(os.environ["SCENE4D_TEST_DATA"]))
    print_run_time(10_000)
