import itertools
import threading

import pytest

from scene4d.utils.errors import UserError
from scene4d.utils.threads import TaskQueue, get_core_count, map_in_threads, prefetch_in_thread


def test_results_are_ordered_and_prefetching_is_bounded():
    items = itertools.count()
    results = map_in_threads(lambda value: value * value, items, worker_count=2)
    assert list(itertools.islice(results, 20)) == [value * value for value in range(20)]
    assert next(items) <= 30


def test_error_is_raised_after_the_preceding_results():
    results = map_in_threads(lambda divisor: 6 // divisor, [3, 2, 0, 1])
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_core_count_variable_is_read_and_validated(monkeypatch):
    monkeypatch.setenv("SCENE4D_CORES", "5")
    assert get_core_count() == 5
    for value in ("0", "-1", "many"):
        monkeypatch.setenv("SCENE4D_CORES", value)
        with pytest.raises(UserError, match=f"SCENE4D_CORES must be an integer >= 1, got '{value}'"):
            get_core_count()


def test_task_queue_keeps_order_and_skips_the_tasks_after_an_error():
    results = []
    with pytest.raises(ZeroDivisionError), TaskQueue(2) as queue:
        for divisor in (1, 2, 0, 4):
            queue.submit(lambda value: results.append(4 // value), divisor)
    assert results == [4, 2]


def test_task_queue_finishes_its_tasks_when_the_block_fails():
    results = []
    may_start = threading.Event()
    with pytest.raises(KeyError), TaskQueue(2) as queue:
        queue.submit(may_start.wait)
        queue.submit(results.append, "saved")
        may_start.set()
        raise KeyError
    assert results == ["saved"]


def test_prefetching_is_one_item_ahead():
    source = iter(range(5))
    items = prefetch_in_thread(source)
    assert [next(items), next(items)] == [0, 1]
    items.close()
    assert next(source) == 3
