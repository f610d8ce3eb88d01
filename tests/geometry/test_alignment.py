import numpy as np
import pytest
import roma
import torch
from evo.core.geometry import umeyama_alignment
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.window_data import make_winding_road
from scene4d.geometry.alignment import Similarity, align_poses, fit_umeyama
from scene4d.geometry.se3_torch import invert_pose, yaw_to_rotation
from scene4d.geometry.stitching import align_point_maps, chain_windows


def make_problem(rng, point_count=200):
    """Return a random similarity and random source points."""
    rotation = roma.rotvec_to_rotmat(torch.from_numpy(rng.normal(size=3)))
    translation = 10 * torch.from_numpy(rng.normal(size=3))
    points = 5 * torch.from_numpy(rng.normal(size=(point_count, 3)))
    return Similarity(rotation, translation, rng.uniform(0.3, 3)), points


@given(st.integers(0, 999), st.booleans())
def test_weighted_umeyama_equals_evo_on_repeated_points(seed, with_scale):
    rng = np.random.default_rng(seed)
    similarity, source = make_problem(rng, 20)
    target = similarity.transform_points(source) + torch.from_numpy(rng.normal(size=(20, 3)))
    repeats = rng.integers(0, 4, 20)

    fit = fit_umeyama(source, target, torch.from_numpy(repeats), with_scale)

    evo_fit = umeyama_alignment(*(points.numpy().repeat(repeats, 0).T for points in (source, target)), with_scale)
    for actual, expected in zip((fit.rotation, fit.translation, fit.scale), evo_fit, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-8)


def test_reflected_points_still_give_a_proper_rotation():
    _, source = make_problem(np.random.default_rng(0))
    assert torch.det(fit_umeyama(source, source * torch.tensor([1, 1, -1])).rotation) == pytest.approx(1)


def test_collinear_points_take_their_roll_from_the_fallback():
    source = torch.arange(9.0).double()[:, None] * torch.tensor([3, 4, 0])
    rotation = yaw_to_rotation(torch.tensor(2.0).double())

    fit = fit_umeyama(source, 2 * source @ rotation.T + 1e5, fallback_rotation=rotation)

    assert fit.scale == pytest.approx(2)
    assert torch.allclose(fit.rotation, rotation, atol=1e-3)


def test_coincident_points_give_a_pure_translation():
    fit = fit_umeyama(torch.full((5, 3), 7.0), torch.full((5, 3), 9.0))
    assert fit.scale == 1
    assert torch.allclose(fit.rotation, torch.eye(3).double())
    assert fit.translation.tolist() == pytest.approx([2, 2, 2])


def test_one_pose_aligns_two_worlds():
    similarity, _ = make_problem(np.random.default_rng(1))
    _, source_poses = make_winding_road(5)
    target_poses = Similarity(similarity.rotation, similarity.translation).transform_poses(source_poses)
    assert torch.allclose(align_poses(source_poses[3], target_poses[3]).transform_poses(source_poses), target_poses)


def test_point_map_alignment_is_robust_to_outliers_and_skips_invalid_points():
    rng = np.random.default_rng(2)
    similarity, source = make_problem(rng, 1000)
    expected = similarity.transform_points(source)

    def compute_mean_error(fit):
        return (fit.transform_points(source) - expected).norm(dim=-1).mean()

    target = expected.clone()
    target[:200] += torch.from_numpy(rng.normal(20, 20, (200, 3)))
    assert compute_mean_error(fit_umeyama(source, target)) > 1
    target[:100] = expected[:100]
    target[200:300] = torch.nan
    target[300:700] = 1e3
    confidence = torch.ones(1000)
    confidence[300:700] = 0

    assert compute_mean_error(align_point_maps(source, target, confidence)) < 0.01
    assert align_point_maps(source, target, confidence, torch.zeros(1000)) is None


def test_overlapping_windows_are_chained_in_any_order():
    _, poses = make_winding_road(12)
    frame_ranges = [range(9, 12), range(3, 7), range(0, 4), range(5, 9)]
    windows = [(frames, invert_pose(poses[frames[0]]) @ poses[frames]) for frames in frame_ranges]

    (first_frames, first_poses), (second_frames, _) = chain_windows(windows)

    assert first_frames == list(range(9))
    assert second_frames == [9, 10, 11]
    assert torch.allclose(first_poses, invert_pose(poses[0]) @ poses[:9])
