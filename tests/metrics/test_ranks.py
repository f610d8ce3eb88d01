import json
import multiprocessing

import numpy as np
import pytest
import torch
import torch.distributed as dist

from benchmarks.box_data import make_boxes
from benchmarks.window_data import make_winding_road
from scene4d.metrics.depth import DepthMetric
from scene4d.metrics.detection import DetectionMetric
from scene4d.metrics.occupancy import OccupancyMetric
from scene4d.metrics.rendering import RenderMetric
from scene4d.metrics.tracking import TrackingMetric
from scene4d.metrics.trajectory import RigMetric, TrajectoryMetric

SAMPLES_BY_RANK = [[], [4, 1], [3, 0, 2]]


def compute_all_metrics(sample_indices):
    depth = DepthMetric()
    occupancy = OccupancyMetric("ab")
    render = RenderMetric()
    rig = RigMetric()
    trajectory = TrajectoryMetric()
    box_metrics = (DetectionMetric(["car"]), TrackingMetric(["car"]))
    for index in sample_indices:
        rng = np.random.default_rng(index)
        clip = index // 3
        frames = range(2 * index, 2 * index + 3)
        depth.update(clip, *torch.from_numpy(rng.uniform(1, 80, (2, 10 + index))))
        occupancy.update(*torch.from_numpy(rng.integers(0, 3, (2, 30))))
        render.update(*torch.from_numpy(rng.random((2, 3, 12, 12))))
        truth_poses = make_winding_road()[1][frames]
        predicted_poses = truth_poses.clone()
        predicted_poses[:, :3, 3] += torch.from_numpy(rng.normal(0, 0.1, (3, 3)))
        rig.update(clip, predicted_poses, truth_poses)
        trajectory.update(clip, frames, predicted_poses, truth_poses)
        for metric in box_metrics:  # all box scores are equal, so the order of the samples matters
            predicted, truth = (make_boxes(xy, [0, 1], track=range(4)) for xy in rng.uniform(0, 4, (2, 4, 2)))
            metric.update((clip, index), predicted, truth)
    metrics = (depth, occupancy, render, rig, trajectory, *box_metrics)
    return {name: value for metric in metrics for name, value in metric.gathered().compute().items()}


def run_rank(rank, directory):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=len(SAMPLES_BY_RANK))
    (directory / f"{rank}.json").write_text(json.dumps(compute_all_metrics(SAMPLES_BY_RANK[rank])))
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_three_ranks_with_one_empty_equal_a_single_process(tmp_path):
    expected = compute_all_metrics(range(5))
    assert len({name.partition("/")[0] for name in expected}) == 7
    assert compute_all_metrics([]) == {}

    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=run_rank, args=(rank, tmp_path), daemon=True) for rank in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)

    for rank in range(3):
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == pytest.approx(expected, rel=1e-12)
