from functools import partial

import numpy as np
import pytest

from scene4d.datamodules.indoor.formats import realsense
from scene4d.datamodules.indoor.recording_reader import Recording
from scene4d.datamodules.indoor.recordings import open_recording
from scene4d.utils.errors import UserError
from tests.support.in_process import get_error_message, run_command


@pytest.fixture
def wait_calls(monkeypatch):
    """Lists the calls of `wait_for_frames`. On a busy machine the SDK can fail to rewind, and is then restarted."""
    sdk = pytest.importorskip("pyrealsense2", exc_type=ModuleNotFoundError)
    original_start = sdk.pipeline.start
    configs = []
    calls = []

    def start(pipeline, config):
        configs.append(config)
        return original_start(pipeline, config)

    def wait_for_frames(pipeline):
        calls.append(None)
        for _ in range(30):
            has_arrived, frameset = pipeline.try_wait_for_frames(1000)
            if has_arrived:
                return frameset
            pipeline.stop()
            original_start(pipeline, configs[-1]).get_device().as_playback().set_real_time(False)
        pytest.fail("The SDK plays no frames.")

    monkeypatch.setattr(sdk.pipeline, "start", start)
    monkeypatch.setattr(sdk.pipeline, "wait_for_frames", wait_for_frames)
    return calls


@pytest.mark.usefixtures("wait_calls")
def test_sdk_playback_gives_the_same_frames_as_the_bag_reader(real_data):
    path = real_data / "indoor/formats/realsense_d435.bag"

    frames = list(Recording(path, realsense.start_camera(3, playback_path=path), 1280))

    expected = open_recording(path)[0]
    assert len(frames) == 3
    np.testing.assert_array_equal(frames[2].image, expected.image)
    assert np.median(np.abs(frames[2].depth - expected.depth)) < 0.015  # the bag has two depth images


def test_command_maps_the_frames_after_the_warm_up_and_never_replaces_that_map(
    real_data, wait_calls, tmp_path, monkeypatch
):
    playback_path = real_data / "indoor/formats/realsense_d435.bag"
    monkeypatch.setattr(realsense, "start_camera", partial(realsense.start_camera, playback_path=playback_path))
    arguments = ("map", "input=realsense:2", "semantics=none", "mapper.update.steps=0")

    result = run_command(*arguments, out=tmp_path)

    assert result["protocol"]["layout"] == "live RealSense"
    assert result["metrics"]["trajectory/tracked"] == 1
    assert len(wait_calls) == 30 + 2
    (tmp_path / "done").unlink()
    assert "cannot be resumed" in get_error_message(*arguments, f"out={tmp_path}")


def test_excessive_frame_count_is_refused_before_the_camera_is_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="from 1 to"):
        open_recording("realsense:999999999")
