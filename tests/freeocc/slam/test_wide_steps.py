import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from scene4d.datamodules.indoor.recordings import open_recording
from scene4d.freeocc.slam.feature_registration import PointMatches
from scene4d.freeocc.slam.system import KeyframeSlam
from scene4d.geometry.se3 import make_pose_from_twist, transform_points
from tests.support.cabinet import render_cabinet_orbit
from tests.support.slam import compute_ate_cm, reindex_frames, run_slam


def test_submaps_with_little_overlap_are_merged_and_published(real_data):
    frames = reindex_frames(open_recording(real_data / "indoor/hololens")[120:230:6])
    slam = KeyframeSlam()

    keyframes = run_slam(slam, frames).keyframes

    assert len(slam.trajectory()) == len(keyframes) == len(frames)
    assert compute_ate_cm(slam, frames) < 5


def test_irregular_steps_around_a_textureless_cabinet_are_tracked():
    frames = render_cabinet_orbit(20, max_step_degrees=12)
    slam = KeyframeSlam()

    run_slam(slam, frames)

    assert len(slam.trajectory()) == len(frames)
    assert compute_ate_cm(slam, frames) < 2


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.integers(0, 1000))
def test_pose_is_found_among_95_percent_wrong_matches(seed):
    rng = np.random.default_rng(seed)
    expected = make_pose_from_twist(rng.normal(0, 0.3, 6))
    sources, targets = rng.uniform([-1, -1, 1], [1, 1, 3], (2, 200, 3))
    targets[:10] = transform_points(expected, sources[:10]) + rng.normal(0, 0.002, (10, 3))
    order = rng.permutation(200)

    actual = PointMatches(sources[order], targets[order]).estimate_pose()

    np.testing.assert_allclose(actual, expected, atol=0.03)
