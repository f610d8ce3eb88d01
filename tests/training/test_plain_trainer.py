"""The module and the datamodule in a user's own script, with Lightning's Trainer and callbacks."""

import dataclasses

import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint, TQDMProgressBar
from pytorch_lightning.loggers import CSVLogger

from scene4d.experiments.builders import build_datamodule, build_module, compose_train_config
from scene4d.f4d.checkpoints import load_model
from scene4d.f4d.module import Foundation4DModule
from scene4d.utils.errors import UserError
from tests.support.training import SCRIPT_OVERRIDES, call_before_training_step

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def build_objects(*overrides):
    config = compose_train_config(*SCRIPT_OVERRIDES, *overrides)
    datamodule = build_datamodule(config)
    return build_module(config, datamodule.spec), datamodule


def test_ten_line_script_fits_validates_tests_predicts_and_reloads(tmp_path):
    config = compose_train_config(*SCRIPT_OVERRIDES, "learn_task_weights=true")
    datamodule = build_datamodule(config)
    module = build_module(config, datamodule.spec)
    best = ModelCheckpoint(monitor="depth/abs_rel")
    callbacks = [best, EarlyStopping("depth/abs_rel"), LearningRateMonitor(), TQDMProgressBar()]
    trainer = Trainer(max_epochs=2, accelerator="cpu", callbacks=callbacks, logger=CSVLogger(tmp_path))
    trainer.fit(module, datamodule)
    (validated,) = trainer.validate(module, datamodule, ckpt_path="best")
    (tested,) = trainer.test(module, datamodule)
    (prediction,) = trainer.predict(module, datamodule)
    loaded = Foundation4DModule.load_from_checkpoint(best.best_model_path)

    assert validated["depth/abs_rel"] == tested["depth/abs_rel"] == float(best.best_model_score)
    batch = datamodule.validation_dataset[0]
    has_depth = batch.depth > 0
    abs_rel = ((prediction.dense.depth - batch.depth).abs() / batch.depth)[:, :1][has_depth[:, :1]].mean()
    assert validated["depth/abs_rel"] == pytest.approx(float(abs_rel), rel=1e-4)
    torch.testing.assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)
    assert loaded.stage == module.stage
    assert load_model(best.best_model_path).tasks == ("geo",)


@pytest.mark.parametrize(
    "options",
    [{"every_n_train_steps": 4}, {"every_n_train_steps": 3}, {"every_n_epochs": 1, "save_on_train_epoch_end": True}],
    ids=["mid-epoch", "last batch of the epoch", "end of the epoch"],
)
def test_resuming_from_stock_checkpoint_equals_uninterrupted_fit(options, tmp_path):
    expected, datamodule = build_objects()
    checkpoint = ModelCheckpoint(tmp_path, save_top_k=-1, **options)
    Trainer(max_epochs=2, callbacks=[checkpoint], limit_val_batches=0, **QUIET).fit(expected, datamodule)

    actual, datamodule = build_objects()
    trainer = Trainer(max_epochs=2, enable_checkpointing=False, limit_val_batches=0, **QUIET)
    trainer.fit(actual, datamodule, ckpt_path=min(tmp_path.iterdir()))

    assert (trainer.global_step, trainer.current_epoch) == (6, 2)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_resuming_under_reordered_classes_is_refused(tmp_path):
    module, datamodule = build_objects("tasks=det")
    trainer = Trainer(max_steps=0, enable_checkpointing=False, limit_val_batches=0, **QUIET)
    trainer.fit(module, datamodule)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    module.model.spec = dataclasses.replace(module.model.spec, box_classes=module.model.spec.box_classes[::-1])
    with pytest.raises(UserError, match="was trained with box_classes"):
        trainer.fit(module, datamodule, ckpt_path=tmp_path / "last.ckpt")


def test_seeds_draw_different_noise_and_seed_zero_keeps_its_own(monkeypatch):
    noise = []
    compute_losses = Foundation4DModule.compute_losses

    def record_noise(module, batch):
        noise.append(float(torch.rand(())))
        return compute_losses(module, batch)

    monkeypatch.setattr(Foundation4DModule, "compute_losses", record_noise)
    for seed in range(3):
        trainer = Trainer(max_steps=2, enable_checkpointing=False, limit_val_batches=0, **QUIET)
        trainer.fit(*build_objects(f"seed={seed}"))

    assert len(set(noise)) == 6
    assert noise[1] == float(torch.rand((), generator=torch.Generator().manual_seed(1)))


def test_overfit_batches_repeats_the_same_batches(monkeypatch):
    checksums = []
    call_before_training_step(monkeypatch, lambda _, batch: checksums.append(int(batch.images.sum())))
    trainer = Trainer(max_epochs=2, overfit_batches=2, enable_checkpointing=False, num_sanity_val_steps=0, **QUIET)
    trainer.fit(*build_objects())
    assert checksums[:2] == checksums[2:] and checksums[0] != checksums[1]


def test_loaders_work_without_a_trainer():
    module, datamodule = build_objects("loader.batch_size=2")
    with pytest.raises(UserError, match="configure"):
        datamodule.train_dataloader()
    datamodule.configure(module.get_data_requirements())
    loader = datamodule.train_dataloader()

    two_epochs = [*loader, *loader]

    assert len(loader) == 2 and len(two_epochs) == 4
    assert torch.equal(two_epochs[3].images, datamodule.train_dataset[3].images)
    assert [batch.images.shape[0] for batch in datamodule.val_dataloader()] == [1]


@pytest.mark.parametrize("override", ["trainer.max_steps=3", "optimizer.ema_decay=0.9", "~callbacks"])
def test_script_refuses_settings_of_the_commands_trainer(override):
    with pytest.raises(UserError, match="has no effect in a script"):
        compose_train_config(override)
