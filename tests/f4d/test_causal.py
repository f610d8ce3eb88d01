"""`CausalStream` against the model on each timestamp's own window."""

from functools import cache

import pytest
import torch

from scene4d.datamodules.generated.street import Streets
from scene4d.f4d.causal import CausalStream
from scene4d.utils.errors import UserError
from tests.support import models

WINDOW_LENGTH = 3
FRAME_COUNT = 6
STREET = Streets("val", val_scenes=1, frames=FRAME_COUNT)


def load_frames(frames):
    return STREET.load(0, frames, (28, 56), ())


@cache
def get_model():
    return models.make_model(**models.EXTENSIONS).eval()


@cache
@torch.no_grad()
def predict_window_ending_at(frame, poses):
    return get_model()(load_frames(range(max(frame - WINDOW_LENGTH + 1, 0), frame + 1))[None], poses=poses)[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("poses", "calls"),
    [
        ("predicted", [[0, 1, 2, 3, 4, 5]]),
        ("predicted", [[0], [0, 1], [2], [2, 3, 4], [5]]),
        ("reference", [[0, 1], [2, 3, 4, 5]]),
    ],
)
def test_each_timestamp_is_the_last_of_its_own_window(device, poses, calls):
    model = get_model() if device == "cpu" else models.make_model(**models.EXTENSIONS).eval().to(device)
    tolerance = {"atol": 1e-4, "rtol": 1e-4} if device == "cpu" else {"atol": 1e-2, "rtol": 1e-2}
    stream = CausalStream(model, WINDOW_LENGTH, poses=poses)
    world_from_camera = {}

    for frames in calls:
        sample = load_frames(frames)
        actual = stream.predict(sample.to(device)).to("cpu")
        for row, frame in enumerate(frames):
            expected = predict_window_ending_at(frame, poses)
            torch.testing.assert_close(actual.dense.depth[row], expected.dense.depth[-1], **tolerance)
            torch.testing.assert_close(actual.gaussians.scales[row], expected.gaussians.scales[-1], **tolerance)
            torch.testing.assert_close(actual.boxes.score[row], expected.boxes.score[-1], **tolerance)
            world_from_camera[frame] = actual.world_from_camera[row]
            if poses == "reference":
                torch.testing.assert_close(actual.world_from_camera[row], sample.world_from_camera[row])
            elif frame:
                expected_motion = expected.world_from_camera[-2, 0].inverse() @ expected.world_from_camera[-1]
                actual_motion = world_from_camera[frame - 1][0].inverse() @ world_from_camera[frame]
                torch.testing.assert_close(actual_motion, expected_motion, **tolerance)


def test_context_gives_the_same_prediction_and_earlier_frames_are_refused():
    stream = CausalStream(get_model(), WINDOW_LENGTH)
    stream.add_context(load_frames([2, 3]))

    actual = stream.predict(load_frames([4]))

    expected = predict_window_ending_at(4, "predicted")
    torch.testing.assert_close(actual.dense.depth[0], expected.dense.depth[-1], atol=1e-4, rtol=1e-4)
    with pytest.raises(UserError, match="got frame 3 of clip 0 after frame 4"):
        stream.predict(load_frames([3]))
