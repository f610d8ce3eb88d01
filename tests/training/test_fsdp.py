import os
import signal

import pytest

from scene4d.cli import main
from scene4d.f4d.checkpoints import load_model
from scene4d.training.fsdp import ShardedModule
from tests.support import models
from tests.support.commands import (
    QUICK_TRAIN_OVERRIDES,
    SCENE4D_COMMAND,
    load_last_checkpoint,
    read_logged_values,
    read_metrics,
    start_process,
    wait_for_exit,
    wait_until,
)
from tests.support.training import read_first_moments

TRAIN = ["train", *QUICK_TRAIN_OVERRIDES, "tasks=all", "data.frames=8", "learn_task_weights=true"]
TRAIN += ["loader.global_batch=4", "trainer.max_steps=3", "optimizer.ema_decay=0.9", "data.val_scenes=1"]


def test_two_sharded_ranks_stop_resume_and_end_as_one_unsharded_rank_does(tmp_path):
    unsharded_run = tmp_path / "unsharded"
    sharded_run = tmp_path / "sharded"
    main([*TRAIN, f"out={unsharded_run}"])
    options = ["trainer.strategy=fsdp", "trainer.devices=2", "model.recompute=true", "trainer.val_check_interval=4"]
    command = [*SCENE4D_COMMAND, *TRAIN, *options, f"out={sharded_run}"]

    process = start_process(*command)
    wait_until(lambda: read_logged_values(sharded_run, "loss/total"), process)
    os.killpg(process.pid, signal.SIGTERM)
    assert "Stopped before the end" in wait_for_exit(process, 1)
    assert load_last_checkpoint(sharded_run)["global_step"] < 3
    wait_for_exit(start_process(*command))

    for name in ("loss/total", "train/gradient_norm", "train/weight/geo"):
        actual = read_logged_values(sharded_run, name) | read_logged_values(sharded_run, name, 1)
        assert actual == pytest.approx(read_logged_values(unsharded_run, name), rel=5e-3)
    expected_moments = read_first_moments(unsharded_run)
    assert (read_first_moments(sharded_run) - expected_moments).norm() < 1e-2 * expected_moments.norm()
    for name in ("depth/abs_rel", "trajectory/ate_cm", "render/psnr"):
        expected = read_metrics(unsharded_run)["metrics"][name]
        assert read_metrics(sharded_run)["metrics"][name] == pytest.approx(expected, rel=5e-3)
    assert load_model(sharded_run).tasks == load_model(unsharded_run).tasks


@pytest.mark.parametrize(("requested", "expected"), [("auto", False), (True, True)])
def test_sharded_training_compiles_only_on_request(requested, expected, monkeypatch):
    monkeypatch.setattr("scene4d.f4d.model._MIN_COMPILED_PATCHES", 0)
    full_model = models.make_model(["geo"])
    full_model.set_runtime("sdpa", True, requested)

    runtime = ShardedModule(full_model).model.aggregator.image_blocks[0].runtime

    assert (runtime.attention, runtime.recompute, runtime.compile) == ("sdpa", True, expected)
    assert full_model.runtime.compile == requested  # validation runs this one


@pytest.mark.gpu
def test_sharded_training_on_one_gpu_follows_unsharded_training(tmp_path):
    command = [*SCENE4D_COMMAND, "train", "tasks=all", "stage=all", "trainer.max_steps=2", "data.val_scenes=2"]
    command += ["trainer.log_every_n_steps=1", "model.recompute=true", "trainer.val_check_interval=2"]
    runs = {strategy: tmp_path / strategy for strategy in ("auto", "fsdp")}
    processes = [start_process(*command, f"trainer.strategy={name}", f"out={run}") for name, run in runs.items()]
    for process in processes:
        wait_for_exit(process)
    losses = read_logged_values(runs["fsdp"], "loss/total")
    assert len(losses) == 8
    assert losses == pytest.approx(read_logged_values(runs["auto"], "loss/total"), rel=0.03)
    assert not any(read_logged_values(runs["fsdp"], "train/skipped_steps").values())
