import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.window_data import (
    Noise,
    assemble_windows,
    generate_windows,
    make_assembler,
    make_winding_road,
    read_real_trajectories,
)
from scene4d.f4d.clips.assembly import ASSEMBLY_METHODS
from scene4d.f4d.clips.window import plan_windows
from scene4d.geometry.se3_torch import invert_pose
from scene4d.io.driving import SKY_CLASS
from scene4d.metrics.trajectory import trajectory_scores


def compute_max_error(method, windows, depth_maps, ground_truth):
    """In metres, with only the first poses made to coincide."""
    predicted = assemble_windows(method, windows, depth_maps).world_from_camera
    aligned = ground_truth[0, 0] @ invert_pose(predicted[0, 0]) @ predicted
    return float((aligned - ground_truth)[..., :3, 3].norm(dim=-1).max())


def compute_ate_cm(method, noise):
    windows, depth_maps, ground_truth = generate_windows(*make_winding_road(120), 24, 5, noise)
    predicted = assemble_windows(method, windows, depth_maps).world_from_camera
    return trajectory_scores(predicted, ground_truth)["trajectory/ate_cm"]


@given(st.integers(1, 300), st.integers(2, 50), st.data())
def test_windows_cover_any_clip(timestamp_count, length, data):
    overlap = data.draw(st.integers(1, length - 1))

    windows = plan_windows(timestamp_count, length, overlap)

    assert (windows[0].start, windows[-1].stop) == (0, timestamp_count)
    assert {len(window) for window in windows} == {min(length, timestamp_count)}
    assert all(first.start < second.start <= first.stop - overlap for first, second in itertools.pairwise(windows))


@pytest.mark.parametrize("method", ASSEMBLY_METHODS)
def test_exact_windows_of_real_drives_assemble_within_a_millimetre(real_data, method):
    for times, poses, window_length in read_real_trajectories(real_data).values():
        assert compute_max_error(method, *generate_windows(times, poses, window_length, 5)) < 1e-3


@pytest.mark.parametrize("method", ASSEMBLY_METHODS)
@pytest.mark.parametrize(("count", "speed", "overlap"), [(2, 8, 5), (13, 8, 5), (20, 0, 5), (20, 8, 1)])
def test_short_uneven_and_stationary_clips_assemble_exactly(method, count, speed, overlap):
    assert compute_max_error(method, *generate_windows(*make_winding_road(count, speed=speed), 12, overlap)) < 1e-3


def test_overlap_that_shows_only_sky_is_aligned_by_poses_and_counted():
    windows, depth_maps, ground_truth = generate_windows(*make_winding_road(19), 12, 5)
    assert make_assembler("stitch_masked", windows, depth_maps).stitch_fallback_count == 0

    depth_maps[1].semantics[:] = SKY_CLASS

    assert compute_max_error("stitch_masked", windows, depth_maps, ground_truth) < 1e-3
    assert make_assembler("stitch_masked", windows, depth_maps).stitch_fallback_count == 1


def test_each_method_removes_the_error_that_it_targets():
    sky_noise = Noise(pixel_depth=0.01, sky_scale=0.5)
    assert compute_ate_cm("stitch_masked", sky_noise) < compute_ate_cm("stitch", sky_noise) / 2
    scale_noise = Noise(shared_scale=0.03)
    assert compute_ate_cm("stitch_masked", scale_noise) < compute_ate_cm("pose_graph", scale_noise) / 2
    depth_noise = Noise(depth_scale=0.03)
    assert compute_ate_cm("pose_graph", depth_noise) < 0.1 < compute_ate_cm("stitch_masked", depth_noise)
    jitter = Noise(jitter_m=0.05)
    assert compute_ate_cm("pose_graph_motion", jitter) < 0.8 * compute_ate_cm("pose_graph", jitter)
