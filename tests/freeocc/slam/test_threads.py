import gc
import threading
from dataclasses import replace

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from scene4d.freeocc.slam.system import KeyframeSlam
from scene4d.utils.errors import UserError
from tests.support.slam import get_room_lap, run_slam


@pytest.fixture(autouse=True)
def _set_two_blas_threads():
    gc.collect()  # releases the limit of any back end that an earlier test abandoned
    with threadpool_limits(2, "blas"):
        yield


def get_blas_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def start_tracking():
    slam = KeyframeSlam()
    for frame in get_room_lap()[:3]:
        slam.track(frame)
    return slam


@pytest.mark.parametrize("first_closed", [0, 1])
def test_blas_limit_is_restored_after_the_last_of_two_overlapping_back_ends(first_closed):
    original_counts = get_blas_thread_counts()
    slams = [start_tracking(), start_tracking()]

    slams[first_closed].close()
    slams[first_closed].close()
    assert get_blas_thread_counts() == {1}
    slams[1 - first_closed].finish()
    assert get_blas_thread_counts() == original_counts != {1}


@pytest.mark.parametrize("method_name", ["close", "finish"])
def test_threads_stop_and_the_trajectory_stays_readable(method_name):
    original_threads = set(threading.enumerate())
    slam = start_tracking()
    assert set(threading.enumerate()) > original_threads

    getattr(slam, method_name)()

    assert set(threading.enumerate()) <= original_threads
    assert list(slam.trajectory()) == [0, 1, 2]


def test_failed_finish_releases_threads_and_the_blas_limit():
    original_threads = set(threading.enumerate())
    original_counts = get_blas_thread_counts()
    slam = KeyframeSlam()

    with pytest.raises(UserError, match="mode=mono"):
        run_slam(slam, [replace(get_room_lap()[0], depth=None)])

    assert set(threading.enumerate()) <= original_threads
    assert get_blas_thread_counts() == original_counts
