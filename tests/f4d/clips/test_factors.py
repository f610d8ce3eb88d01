import json

import pytest
import torch

from scene4d.f4d.clips.factors import find_suspect_loops, make_clip_factors, read_factors, validate_position_priors
from scene4d.geometry.pose_graph import PoseGraphEdges
from scene4d.utils.errors import UserError

LOOP = {"first": 0, "second": 4, "translation": [0, 0, 1], "rotation": [1, 0, 0, 0]}
FIXES = [{"time": 100 + time, "position": [5e5 + time, 4e6, 0], "sigma": 1} for time in (-9, 0.5, 2)]
FRAMES = [0, 2, 4]
TIMES_US = [100_000_000, 101_000_000, 102_000_000]


def read_clip_factors(directory, entry, clip_name="drive"):
    path = directory / "factors.json"
    path.write_text(json.dumps({"version": 1, "clips": {clip_name: entry}}))
    return make_clip_factors(read_factors(path, ["drive"])["drive"], FRAMES, TIMES_US)


def test_factors_are_relative_to_the_clip(tmp_path):
    factors = read_clip_factors(tmp_path, {"loops": [LOOP], "gnss": FIXES})

    assert factors.loop_edges.second.tolist() == [2]
    assert factors.loop_edges.first_from_second[0, :3, 3].tolist() == [0, 0, 1]
    assert factors.gnss_origin.tolist() == [5e5 + 0.5, 4e6, 0]
    assert factors.position_priors.times.tolist() == [0.5, 2]
    assert factors.position_priors.positions.tolist() == [[0, 0, 0], [1.5, 0, 0]]
    assert factors.position_priors.sigmas.tolist() == [[1, 1, 1]] * 2


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"loops": [LOOP | {"second": 3}]}, "frame 3"),
        ({"loops": [LOOP | {"second": 0}]}, "first == second == 0"),
        ({"loops": [LOOP | {"rotation": [0, 0, 0, 0]}]}, r"loops\[0\].rotation must be a unit quaternion"),
        ({"loops": [LOOP | {"translation": [1]}]}, r"loops\[0\].translation"),
        ({"loops": [LOOP | {"translation": [True, 0, 0]}]}, r"loops\[0\].translation"),
        ({"loops": [LOOP | {"wieght": 5}]}, "Unknown key .*wieght.* Did you mean .*weight"),
        ({"gnss": [{"time": 1, "position": [0, 0, 0]}]}, "sigma is missing"),
        ({"gnss": [FIXES[1] | {"sigma": [1, 1, 0]}]}, "sigma"),
        ({"gnss": [FIXES[1] | {"position": [float("nan"), 0, 0]}]}, "position"),
        ({"gnss": FIXES[:2]}, "two GNSS fixes within the clip"),
        ({"gps": FIXES}, "Unknown key 'clips.drive.gps'"),
    ],
)
def test_invalid_factor_is_named(tmp_path, entry, message):
    with pytest.raises(UserError, match=message):
        read_clip_factors(tmp_path, entry)


def test_unknown_clip_is_named(tmp_path):
    with pytest.raises(UserError, match=r"drvie.*Did you mean drive"):
        read_clip_factors(tmp_path, {}, clip_name="drvie")


def test_fixes_in_degrees_are_refused_and_metres_are_accepted(tmp_path):
    times = torch.arange(3).double()
    predicted_positions = times[:, None] * torch.tensor([10.0, 0, 0])

    def make_priors(step):
        fixes = [{"time": 100 + time, "position": [48.1 + step * time, 11.5, 520], "sigma": 1} for time in range(3)]
        return read_clip_factors(tmp_path, {"gnss": fixes}).position_priors

    validate_position_priors(make_priors(step=3.0), times, predicted_positions)  # a model may be far off
    validate_position_priors(make_priors(step=0.0), times, 0.01 * predicted_positions)  # a parked vehicle
    with pytest.raises(UserError, match="not as latitude and longitude"):
        validate_position_priors(make_priors(step=9e-5), times, predicted_positions)


def test_loop_that_drift_cannot_explain_is_found():
    poses = torch.eye(4, dtype=torch.float64).repeat(21, 1, 1)
    poses[:, 2, 3] = 100 - 10 * (torch.arange(21) - 10).abs()  # 100 m out, and back
    poses[:, 0, 3] = 0.5 * torch.arange(21)  # with 10 m of drift
    same_place = torch.eye(4, dtype=torch.float64).expand(2, 4, 4)
    loops = PoseGraphEdges(torch.tensor([0, 2]), torch.tensor([20, 10]), same_place, torch.ones(2))
    assert find_suspect_loops(loops, poses) == [1]
