"""Detection metrics against the devkit, the tracker's ablation on real detections, and the tracker's run time.

SCENE4D_TEST_DATA=DIR python -m benchmarks.boxes
"""

import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.box_data import compute_devkit_metrics, generate_traffic, make_devkit_evaluation
from scene4d.datamodules.driving.nuscenes.source import NuScenes
from scene4d.io.submission import read_submission
from scene4d.tracking.benchmark import BoxBenchmark, BoxesByFrame, match_submission
from scene4d.tracking.tracker import MultiObjectTracker

STEPS = ("hungarian", "kalman", "reconnect", "interpolate", "smooth")
GREEDY_TRACKER = MultiObjectTracker(**dict.fromkeys(STEPS, False))
TRACKERS = {
    **{f"greedy, {gate} m gate": replace(GREEDY_TRACKER, max_distance=gate) for gate in (2, 3, 6, 4)},
    **{
        f"+ {step}": replace(GREEDY_TRACKER, **dict.fromkeys(STEPS[: index + 1], True))
        for index, step in enumerate(STEPS)
    },
    "greedy, 4 m gate, duplicates kept": replace(GREEDY_TRACKER, suppress=False),
    "full, duplicates kept": MultiObjectTracker(suppress=False),
}


def print_run_time(name: str, function: Callable[[], Any], run_count: int = 3) -> Any:
    """Time `function`, and return its last result."""
    durations = []
    cpu_durations = []
    for _ in range(run_count):
        start_time = time.perf_counter()
        start_cpu_time = time.process_time()
        result = function()
        durations.append(time.perf_counter() - start_time)
        cpu_durations.append(time.process_time() - start_cpu_time)
    best = f"{min(durations):.3f} s ({min(cpu_durations):.3f} s of CPU)"
    print(f"{name}: best of {run_count} {best}, first {durations[0]:.3f} s")
    return result


def compare_with_devkit(root: Path, benchmark: BoxBenchmark, detections: BoxesByFrame) -> None:
    actual = print_run_time("filters, matching and metrics", lambda: benchmark.compute_metrics("detection", detections))
    with tempfile.TemporaryDirectory() as directory:
        evaluation = make_devkit_evaluation(root, root / "detections.json", directory)
        expected = print_run_time("the devkit's matching and metrics", lambda: compute_devkit_metrics(evaluation))
    print(f"largest difference: {max(abs(actual[name] - value) for name, value in expected.items()):.1e}\n")


def print_tracker_ablation(source: NuScenes, benchmark: BoxBenchmark, detections: BoxesByFrame) -> None:
    scene_benchmarks = [BoxBenchmark(source, keys) for keys in benchmark.group_keys_by_clip().values()]
    print("| HOTA, % |", " | ".join(clip.name for clip in source.clips), "| both |")
    for name, tracker in TRACKERS.items():
        tracks = benchmark.track_detections(detections, tracker)
        values = [item.compute_metrics("tracking", tracks)["tracking/HOTA"] for item in (*scene_benchmarks, benchmark)]
        print(f"| {name} |", " | ".join(f"{100 * value:.1f}" for value in values), "|")


def main() -> None:
    root = Path(os.environ["SCENE4D_TEST_DATA"], "driving/nuscenes_mini_val")
    source = NuScenes(root, "mini_val")
    benchmark, detections = match_submission(read_submission(root / "detections.json", source.spec), source)
    compare_with_devkit(root, benchmark, detections)
    print_tracker_ablation(source, benchmark, detections)
    times, traffic, _ = generate_traffic(600, 200, missed=0)
    print_run_time("\ntracking 600 frames of 200 boxes", lambda: MultiObjectTracker()(times, traffic))


if __name__ == "__main__":
    main()
