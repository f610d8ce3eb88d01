"""Training on several ranks, and how a process finds its rank."""

import os
import signal
import sys

import pytest
import torch

from scene4d.cli import main
from scene4d.training.distributed import is_global_zero
from tests.support.commands import (
    SCENE4D_COMMAND,
    load_last_checkpoint,
    read_logged_values,
    read_metrics,
    start_process,
    wait_for_exit,
    wait_until,
)
from tests.support.training import MICRO_TRAIN, SCRIPT_OVERRIDES, read_first_moments

# Three validation windows, so that two ranks score unequal numbers of them. An epoch is two steps.
DATA = ["data.train_scenes=8", "data.val_scenes=3", "data.frames=2"]
TRAIN = [*MICRO_TRAIN, *DATA, "loader.global_batch=4", "trainer.max_steps=4"]

PLAIN_SCRIPT = """
import sys
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from scene4d.experiments.builders import build_datamodule, build_module, compose_train_config

config = compose_train_config(*sys.argv[1:])
datamodule = build_datamodule(config)
module = build_module(config, datamodule.spec)
callbacks = [ModelCheckpoint("kept", monitor="depth/abs_rel"), EarlyStopping("depth/abs_rel", 100, patience=1)]
trainer = Trainer(accelerator="cpu", devices=2, max_epochs=9, limit_train_batches=1, callbacks=callbacks, logger=False)
trainer.fit(module, datamodule)
print(f"rank {trainer.global_rank}: {trainer.global_step} steps, {module.protocol['samples']} samples")
"""


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Run two jobs of two ranks from an empty directory, and return the sweep's directory and the output."""
    working_directory = tmp_path_factory.mktemp("home")
    command = [*SCENE4D_COMMAND, *TRAIN, "-m", "tasks=geo,det", "trainer.devices=2", "out=sweep"]
    output = wait_for_exit(start_process(*command, cwd=working_directory))
    return working_directory / "sweep", output


def test_sweep_runs_each_job_once_in_one_directory(sweep):
    sweep_directory, output = sweep
    assert [path.name for path in sweep_directory.parent.iterdir()] == ["sweep"]
    assert sorted(path.name for path in sweep_directory.iterdir() if path.is_dir()) == ["tasks=det", "tasks=geo"]
    assert output.count("Results:") == output.count("Starting weights") == 2
    for task in ("geo", "det"):
        run = sweep_directory / f"tasks={task}"
        assert (run / "done").exists()
        assert [path.name for path in (run / "logs").iterdir()] == ["version_0"]
        assert list(read_logged_values(run, "loss/total")) == [1, 2, 3, 4]


@pytest.mark.parametrize("task", ["geo", "det"])
def test_one_and_two_ranks_give_equal_metrics_on_an_odd_number_of_windows(sweep, task, tmp_path):
    run = sweep[0] / f"tasks={task}"
    main(["eval", *DATA, "trainer.accelerator=cpu", f"checkpoint={run}", f"out={tmp_path}"])
    one_rank = read_metrics(tmp_path)
    two_ranks = read_metrics(run)
    assert one_rank["protocol"]["samples"] == two_ranks["protocol"]["samples"] == 3
    assert one_rank["metrics"] == pytest.approx(two_ranks["metrics"], rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("task", ["geo", "det"])
def test_one_and_two_ranks_make_the_same_updates(sweep, task, tmp_path):
    two_rank_run = sweep[0] / f"tasks={task}"
    main([*TRAIN, f"tasks={task}", f"out={tmp_path}"])
    for name in ("train/gradient_norm", "loss/total"):
        assert read_logged_values(tmp_path, name) == pytest.approx(read_logged_values(two_rank_run, name), rel=1e-3)
    expected = read_first_moments(tmp_path)
    assert (read_first_moments(two_rank_run) - expected).norm() < 1e-3 * expected.norm()


def test_two_ranks_run_model_checkpoint_early_stopping_progress_bar_and_profiler(tmp_path):
    options = ["monitor=depth/abs_rel", "callbacks=[model_checkpoint,early_stopping,tqdm_progress_bar]"]
    options += ["callbacks.early_stopping.patience=1", "callbacks.early_stopping.min_delta=100"]  # nothing improves
    options += [
        "trainer.devices=2",
        "trainer.max_steps=50",
        "trainer.enable_progress_bar=true",
        "trainer.profiler=simple",
    ]

    output = wait_for_exit(start_process(*SCENE4D_COMMAND, *TRAIN, *options, f"out={tmp_path}"))

    errors_by_step = read_logged_values(tmp_path, "depth/abs_rel")
    assert list(errors_by_step) == [2, 4] and load_last_checkpoint(tmp_path)["global_step"] == 4
    names = {path.name for path in (tmp_path / "checkpoints").iterdir()}
    assert names == {"best.ckpt", "last.ckpt", "epoch=0-step=2.ckpt", "epoch=1-step=4.ckpt"}
    best = torch.load(tmp_path / "checkpoints/best.ckpt", weights_only=True)
    assert best["global_step"] == min(errors_by_step, key=errors_by_step.get)
    assert "Epoch 1" in output and "FIT Profiler Report" in output


def test_plain_trainer_runs_model_checkpoint_and_early_stopping_on_two_ranks(tmp_path):
    (tmp_path / "script.py").write_text(PLAIN_SCRIPT)
    output = wait_for_exit(start_process(sys.executable, "script.py", *SCRIPT_OVERRIDES, *DATA, cwd=tmp_path))
    assert "rank 0: 2 steps, 3 samples" in output
    assert len(list((tmp_path / "kept").iterdir())) == 1


def test_two_ranks_and_their_workers_survive_sigterm_to_all_long_enough_to_save(tmp_path):
    options = ["trainer.max_steps=10000", "trainer.devices=2", "trainer.strategy=ddp_one_device", "loader.workers=1"]
    process = start_process(*SCENE4D_COMMAND, *TRAIN, *options, f"out={tmp_path}")
    wait_until(lambda: read_logged_values(tmp_path, "loss/total"), process)
    os.killpg(process.pid, signal.SIGTERM)
    output = wait_for_exit(process, 1)
    assert "Stopped before the end" in output and "Traceback" not in output
    assert load_last_checkpoint(tmp_path)["global_step"] == max(read_logged_values(tmp_path, "loss/total"))
    assert not (tmp_path / "done").exists()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", True),
        ("TORCHELASTIC_RUN_ID=a RANK=0 LOCAL_RANK=0 SLURM_PROCID=1", True),
        ("TORCHELASTIC_RUN_ID=a RANK=0 LOCAL_RANK=0 NODE_RANK=1", True),
        ("TORCHELASTIC_RUN_ID=a RANK=2 LOCAL_RANK=0 SLURM_PROCID=0", False),
        ("RANK=0 SLURM_PROCID=1", True),
        ("RANK=0 LOCAL_RANK=1", False),
        ("SLURM_PROCID=1", False),
        ("NODE_RANK=1 LOCAL_RANK=0", False),
    ],
)
def test_rank_variable_decides_which_process_is_first(variables, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(variable.split("=") for variable in variables.split()))
    assert is_global_zero() == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trainer.devices=2"], "need out="),
        (["out=run"], "2 ranks were started"),
        (["-m", "seed=0,1", "trainer.devices=2", "out=run"], "whole sweep"),
    ],
)
@pytest.mark.parametrize("variables", [{"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "2"}, {"SLURM_STEP_NUM_TASKS": "2"}])
def test_processes_that_would_not_form_one_job_are_refused(arguments, message, variables, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match=message):
        main(["train", *arguments])
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_two_gloo_ranks_train_every_head_on_one_gpu(tmp_path):
    options = ["trainer.devices=2", "trainer.strategy=ddp_one_device", "trainer.precision=bf16-mixed"]
    options += ["attention=triton", "model.compile=true", "model.recompute=true"]
    options += ["tasks=all", "trainer.max_steps=24", "stage.learning_rate=3e-3", "trainer.log_every_n_steps=1"]
    process = start_process(
        *SCENE4D_COMMAND, "train", *options, "data.val_scenes=3", "data.frames=12", f"out={tmp_path}"
    )
    output = process.communicate()[0]  # compiling can exceed the timeout of `wait_for_exit`
    assert process.returncode == 0, output
    losses = list(read_logged_values(tmp_path, "loss/total").values())
    assert len(losses) == 24 and sum(losses[-3:]) < 0.8 * sum(losses[:3])
    assert not any(read_logged_values(tmp_path, "train/skipped_steps").values())
