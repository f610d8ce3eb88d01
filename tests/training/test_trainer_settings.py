"""`trainer.*`, `monitor=`, `callbacks=`, `optimizer=` and `scheduler=` in `scene4d train`."""

import logging
import math

import pytest
import torch

from scene4d.cli import main
from scene4d.f4d.checkpoints import read_checkpoint
from scene4d.f4d.evaluation import Evaluator
from scene4d.training.monitor import infer_monitor_mode
from scene4d.training.trainer import resolve_accelerator
from scene4d.utils.errors import UserError
from tests.support.commands import load_last_checkpoint, read_logged_values
from tests.support.in_process import get_error_message, run_command
from tests.support.training import MICRO_TRAIN, assert_equal_weights, call_before_training_step


def script_validation_results(monkeypatch, values):
    """Make successive validations report `values` as `depth/abs_rel`."""
    compute_metrics = Evaluator.compute_metrics
    values = iter(values)
    monkeypatch.setattr(
        Evaluator, "compute_metrics", lambda evaluator: compute_metrics(evaluator) | {"depth/abs_rel": next(values)}
    )


@pytest.mark.parametrize(
    ("settings", "step_count", "validated_steps"),
    [
        (["max_epochs=0"], 0, [0]),
        (["max_epochs=3", "check_val_every_n_epoch=2", "limit_train_batches=1"], 3, [2, 3]),
        (["max_epochs=1", "val_check_interval=0.34"], 3, [1, 2, 3]),
        (["max_epochs=2", "max_steps=3", "accumulate_grad_batches=2", "val_check_interval=4"], 3, [2, 3]),
        (["max_epochs=2", "overfit_batches=1"], 2, [2]),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) and isinstance(value[0], str) else "",
)
def test_limits_and_validation_schedule_have_lightnings_meaning(settings, step_count, validated_steps, tmp_path):
    main([*MICRO_TRAIN, *(f"trainer.{setting}" for setting in settings), f"out={tmp_path}"])
    assert load_last_checkpoint(tmp_path)["global_step"] == step_count
    assert list(read_logged_values(tmp_path, "loss/total")) == list(range(1, step_count + 1))
    assert list(read_logged_values(tmp_path, "depth/abs_rel")) == validated_steps


def test_profiler_reports_and_last_step_is_logged_between_intervals(tmp_path, caplog, capsys):
    settings = ["trainer.profiler=simple", "trainer.log_every_n_steps=2", "trainer.enable_progress_bar=true"]
    profiler_logger = logging.getLogger("pytorch_lightning.profilers")
    profiler_logger.addHandler(caplog.handler)
    try:
        main([*MICRO_TRAIN, *settings, "trainer.max_steps=3", f"out={tmp_path}"])
    finally:
        profiler_logger.removeHandler(caplog.handler)
    assert "FIT Profiler Report" in caplog.text and "training_step" in caplog.text
    assert list(read_logged_values(tmp_path, "loss/total")) == [2, 3]
    assert "stage short: 100%" in capsys.readouterr().err


@pytest.mark.parametrize(("values", "best_step"), [([0.5, 0.2, 0.4, 0.4], 2), ([0.5, math.nan, 0.1], 5)])
def test_monitor_keeps_the_best_checkpoint(values, best_step, tmp_path, monkeypatch):
    script_validation_results(monkeypatch, values)
    schedule = ["trainer.max_steps=3", "trainer.val_check_interval=1"]
    if best_step == 5:  # only the validation after the last step sees the best weights
        schedule = ["trainer.max_steps=5", "trainer.val_check_interval=2"]
    main([*MICRO_TRAIN, *schedule, "monitor=depth/abs_rel", f"out={tmp_path}"])
    best = torch.load(tmp_path / "checkpoints/best.ckpt", weights_only=True)
    assert best["global_step"] == best_step
    assert read_checkpoint(tmp_path / "checkpoints/best.ckpt").tasks == ("geo",)


def test_early_stopping_finishes_the_run_at_its_real_step(tmp_path, monkeypatch):
    script_validation_results(monkeypatch, [0.5, 0.6, 0.6, 0.6])
    command = [*MICRO_TRAIN, "monitor=depth/abs_rel", "callbacks=early_stopping", "callbacks.early_stopping.patience=1"]
    command += ["trainer.limit_train_batches=1", "stage.steps=50", f"out={tmp_path}"]
    main(command)
    assert (tmp_path / "done").exists()
    assert list(read_logged_values(tmp_path, "depth/abs_rel")) == [1, 2]

    (tmp_path / "done").unlink()  # as after a kill during the last validation
    main(command)
    assert load_last_checkpoint(tmp_path)["global_step"] == 2


@pytest.mark.parametrize("arguments", ["", ",monitor:depth/abs_rel"])
def test_stock_model_checkpoint_saves_without_a_validation_schedule(arguments, tmp_path):
    callback = f"trainer.callbacks=[{{_target_:pytorch_lightning.callbacks.ModelCheckpoint{arguments}}}]"
    main([*MICRO_TRAIN, callback, "trainer.max_steps=1", f"out={tmp_path}"])
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} == {"epoch=0-step=1.ckpt", "last.ckpt"}


def test_finished_run_is_extended_on_the_longer_schedule(tmp_path):
    constant = [*MICRO_TRAIN, "scheduler=constant", "scheduler.warmup_steps=3"]
    main([*constant, "trainer.max_steps=4", f"out={tmp_path / 'long'}"])
    for step_count in (2, 4):
        main([*constant, f"trainer.max_steps={step_count}", f"out={tmp_path / 'extended'}"])
    assert_equal_weights(tmp_path / "extended", tmp_path / "long")
    assert "max_steps" in get_error_message(*constant, "trainer.max_steps=3", f"out={tmp_path / 'extended'}")


def test_first_step_of_an_extension_has_the_longer_schedules_rate(tmp_path, monkeypatch):
    rates = []
    call_before_training_step(monkeypatch, lambda module, _: rates.append(module.optimizers().param_groups[-1]["lr"]))
    for step_count in (1, 2):
        main(
            [
                *MICRO_TRAIN,
                "optimizer.lr=0.01",
                "scheduler.min_lr_ratio=0",
                f"stage.steps={step_count}",
                f"out={tmp_path}",
            ]
        )
    assert rates == pytest.approx([0.01, 0.005])  # the middle of a cosine from 0.01 to 0


def test_optimizer_and_scheduler_keys_reach_the_optimizer(tmp_path):
    keys = ["optimizer.betas=[0.8,0.99]", "optimizer.lr=0.01", "scheduler=linear", "scheduler.warmup_steps=2"]
    main([*MICRO_TRAIN, *keys, "scheduler.min_lr_ratio=0", "trainer.max_steps=3", f"out={tmp_path}"])
    groups = load_last_checkpoint(tmp_path)["optimizer_states"][0]["param_groups"]
    assert {tuple(group["betas"]) for group in groups} == {(0.8, 0.99)}
    rates = read_logged_values(tmp_path, "train/learning_rate")  # each is that of the following step
    assert rates == pytest.approx({1: 0.01 * 2 / 3, 2: 0.01 / 3, 3: 0})


def test_ema_is_the_normalised_average_and_resumes(tmp_path, monkeypatch):
    name = "model.dense.depth.output.bias"
    command = [*MICRO_TRAIN, "optimizer.ema_decay=0.5", "scheduler=constant", "scheduler.warmup_steps=0"]
    command += ["trainer.val_check_interval=2"]
    weights = []
    with monkeypatch.context() as patch:
        call_before_training_step(patch, lambda module, _: weights.append(module.get_parameter(name).detach().clone()))
        result = run_command(*command, "trainer.max_steps=3", out=tmp_path / "whole")
    checkpoint = load_last_checkpoint(tmp_path / "whole")
    expected = (weights[1] + 2 * weights[2] + 4 * checkpoint["ema_training_weights"][name]) / 7
    torch.testing.assert_close(checkpoint["state_dict"][name], expected, rtol=1e-5, atol=1e-9)

    run_command(*command, "trainer.max_steps=2", out=tmp_path / "parts")
    assert run_command(*command, "trainer.max_steps=3", out=tmp_path / "parts") == result
    assert_equal_weights(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["+ckpt_path=old.ckpt"], "checkpoint=FILE"),
        (["+optimizer.momentum=0.9"], "momentum"),
        (["+trainer.max_epoch=1"], "trainer.max_epochs"),
        (["trainer.max_time=soon"], "DD:HH:MM:SS"),
        (["trainer.strategy=fsdp_cpu_offload"], "Use trainer.strategy=fsdp"),
        (["trainer.strategy=ddp_spawn"], "Use ddp"),
        (["trainer.precision=64"], "need float32"),
        (["trainer.precision=bf16-true"], "need float32"),
        (["trainer.accelerator=mps"], "no float64"),
        (["loader.global_batch=2", "trainer.accumulate_grad_batches=3"], "only one of them"),
        (["monitor=detection/mAP"], "not a validation metric of tasks"),
        (["monitor=depth/absrel"], "not a built-in one"),
        (["callbacks=early_stopping"], "set monitor="),
        (["monitor=depth/abs_rel", "callbacks=early_stopping", "callbacks.early_stopping.mode=up"], "`mode` can be"),
        (["+task_weights.goe=2"], "Did you mean geo"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_setting_that_would_go_wrong_is_refused(overrides, message, tmp_path):
    assert message in get_error_message(*MICRO_TRAIN, *overrides, f"out={tmp_path}")
    assert not (tmp_path / "checkpoints").exists()


def test_auto_accelerator_is_the_cpu_on_apple_silicon(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert resolve_accelerator("auto") == "cpu"
    with pytest.raises(UserError, match="no float64"):
        resolve_accelerator("gpu")


def test_monitor_mode_follows_the_metric():
    errors = ["depth/abs_rel/0-20m", "trajectory/ate_rigid_cm", "rig/rotation_deg", "detection/mAVE", "render/lpips"]
    accuracies = ["depth/delta_1.25", "rig/mAA@15", "detection/mAP", "detection/NDS", "occupancy/miou", "render/psnr"]
    assert {infer_monitor_mode(name) for name in errors} == {"min"}
    assert {infer_monitor_mode(name) for name in accuracies} == {"max"}
    assert infer_monitor_mode("trajectory/scale") is None


def test_run_can_omit_its_validation(tmp_path):
    result = run_command(*MICRO_TRAIN, "trainer.max_steps=0", "trainer.limit_val_batches=0", out=tmp_path)
    assert result["metrics"] == {} and result["protocol"]["samples"] == 0
    assert load_last_checkpoint(tmp_path)["global_step"] == 0
