"""However a run is interrupted, it keeps its steps, and resuming gives the weights of an uninterrupted run."""

import os
import signal

import pytest
import torch

from scene4d.cli import main
from scene4d.datamodules.generated.street import Streets
from scene4d.utils.errors import UserError
from tests.support.commands import (
    SCENE4D_COMMAND,
    load_last_checkpoint,
    read_logged_values,
    read_metrics,
    start_process,
    wait_for_exit,
    wait_until,
)
from tests.support.in_process import get_error_message, run_command
from tests.support.rig_files import write_rig
from tests.support.training import (
    MICRO_MODEL,
    MICRO_OVERRIDES,
    MICRO_TRAIN,
    assert_equal_weights,
    call_before_training_step,
)

# Two stages of three steps. A step has two batches, and an epoch two steps.
TWO_STAGES = ["train", *(override for override in MICRO_OVERRIDES if not override.startswith("stage")), "stage=all"]
TWO_STAGES += ["trainer.max_steps=3", "stage.short.window=2", "stage.long.window=2", "loader.global_batch=2"]


@pytest.fixture(scope="module", autouse=True)
def single_thread():
    """As in the killed process, since the number of threads changes the order of sums."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("uninterrupted")
    main([*TWO_STAGES, f"out={run}"])
    return run


def assert_equal_results(actual_run, expected_run):
    assert_equal_weights(actual_run, expected_run)
    assert read_metrics(actual_run) == read_metrics(expected_run)


def test_killed_run_ends_with_weights_of_uninterrupted_run(uninterrupted_run, tmp_path):
    process = start_process(*SCENE4D_COMMAND, *TWO_STAGES, "checkpoint_every=2", f"out={tmp_path}")
    wait_until((tmp_path / "checkpoints" / "short.ckpt").exists, process)
    os.killpg(process.pid, signal.SIGKILL)
    wait_for_exit(process, -signal.SIGKILL)
    assert not (tmp_path / "done").exists()
    (tmp_path / "checkpoints" / f".{'0' * 32}.ckpt").write_bytes(b"PK")  # what a kill during a write leaves
    assert "seed" in get_error_message(*TWO_STAGES, "seed=1", f"out={tmp_path}")

    main([*TWO_STAGES, "checkpoint_every=1", f"out={tmp_path}"])

    assert min(read_logged_values(tmp_path, "loss/total", 1)) > 2
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} == {"short.ckpt", "last.ckpt"}
    assert_equal_results(tmp_path, uninterrupted_run)


def test_every_signal_and_a_crash_save_the_steps_so_far(uninterrupted_run, tmp_path, monkeypatch):
    """Each start is interrupted in its first or second step, with half of that step's batches accumulated."""

    def run_until_interrupted(batch_count, interrupt):
        batches = []

        def count_batch(module, batch):
            batches.append(batch)
            if len(batches) == batch_count:
                interrupt()

        with monkeypatch.context() as patch, pytest.raises((SystemExit, ZeroDivisionError)) as stop:
            call_before_training_step(patch, count_batch)
            main([*TWO_STAGES, f"out={tmp_path}"])
        assert not (tmp_path / "done").exists()
        return stop.value

    def read_saved_step(name):
        return torch.load(tmp_path / "checkpoints" / name, weights_only=True)["global_step"]

    handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)]
    assert run_until_interrupted(1, lambda: signal.raise_signal(signal.SIGINT)).code == 130
    assert read_saved_step("short.ckpt") == 1
    assert "Stopped" in run_until_interrupted(1, lambda: signal.raise_signal(signal.SIGHUP)).code
    assert read_saved_step("short.ckpt") == 2
    assert "Stopped" in run_until_interrupted(3, lambda: signal.raise_signal(signal.SIGTERM)).code
    assert read_saved_step("last.ckpt") == 1
    assert isinstance(run_until_interrupted(4, lambda: 1 / 0), ZeroDivisionError)
    assert read_saved_step("last.ckpt") == 2
    assert [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)] == handlers

    main([*TWO_STAGES, f"out={tmp_path}"])

    assert list(read_logged_values(tmp_path, "loss/total", 4)) == [6]
    assert_equal_results(tmp_path, uninterrupted_run)


def test_max_time_stops_unfinished_and_each_start_makes_progress(uninterrupted_run, tmp_path):
    command = [*TWO_STAGES, "trainer.max_time=00:00:00:00", f"out={tmp_path}"]
    for step in (1, 2):
        assert f"max_time elapsed at step {step} of 3" in get_error_message(*command)
        assert not (tmp_path / "done").exists() and not (tmp_path / "metrics.json").exists()
    main([*TWO_STAGES, f"out={tmp_path}"])
    assert_equal_results(tmp_path, uninterrupted_run)


def test_checkpoint_is_saved_by_elapsed_time(tmp_path, monkeypatch):
    saved_steps = []

    def record_saved_step(module, batch):
        saved_steps.append(load_last_checkpoint(tmp_path)["global_step"] if module.global_step else None)

    call_before_training_step(monkeypatch, record_saved_step)
    main([*MICRO_TRAIN, "trainer.max_steps=3", "checkpoint_every_minutes=1e-9", f"out={tmp_path}"])
    assert saved_steps == [None, 1, 2]


def test_data_that_stays_unreadable_saves_and_names_the_error(uninterrupted_run, tmp_path, monkeypatch):
    def fail_to_load(*arguments):
        raise UserError("street.jpg is missing.")

    def remove_data_in_second_step(module, batch):
        if module.global_step == 1:
            patch.setattr(Streets, "load", fail_to_load)

    with monkeypatch.context() as patch:
        call_before_training_step(patch, remove_data_in_second_step)
        message = get_error_message(*TWO_STAGES, f"out={tmp_path}")
    assert "street.jpg is missing" in message and "Step 1 is saved" in message
    main([*TWO_STAGES, f"out={tmp_path}"])
    assert_equal_results(tmp_path, uninterrupted_run)


def test_corrupt_image_is_named_and_blocks_neither_training_nor_its_validation(tmp_path, caplog, capsys):
    root = write_rig(tmp_path / "rig", cameras=2, frames=4)
    (root / "val/drive/boxes.csv").unlink()  # which makes every frame a keyframe
    corrupt_path = root / "val/drive/images/cam1/0.31.jpg"
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:100])
    data = "data=folder", f"data.root={root}", "data.split=val"

    result = run_command("train", *data, *MICRO_MODEL, "stage.window=2", "trainer.max_steps=6", out=tmp_path / "run")

    assert load_last_checkpoint(tmp_path / "run")["global_step"] == 6
    assert f"Training skips a window that cannot be read: {corrupt_path}" in caplog.text + capsys.readouterr().err
    assert result["protocol"]["subset"] == "3 of 4 keyframes"
    assert str(corrupt_path) in result["protocol"]["unreadable"][0]
    message = get_error_message("eval", *data, f"checkpoint={tmp_path / 'run'}", f"out={tmp_path / 'eval'}")
    assert str(corrupt_path) in message
