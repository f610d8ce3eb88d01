"""Foundation4D as a LightningModule."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.callbacks import BaseFinetuning
from torch import Tensor
from torch.distributed.tensor import DTensor

from scene4d.datamodules.driving.datamodule import DataRequirements, DrivingDataModule
from scene4d.datamodules.driving.loaders import (
    EvaluationLoader,
    UnreadableBatch,
    align_loop_progress,
    count_epoch_batches,
)
from scene4d.datamodules.driving.window_datasets import TrainingBatchDataset, WindowConfig
from scene4d.f4d import checkpoints
from scene4d.f4d.checkpoint_paths import resolve_checkpoint_path
from scene4d.f4d.evaluation import EvaluationConfig, Evaluator, ValidationOutput
from scene4d.f4d.graphed_loss import GraphedLoss, should_use_cuda_graph
from scene4d.f4d.heads.extra import ExtraHeads
from scene4d.f4d.losses.balance import TaskBalance
from scene4d.f4d.losses.common import LossTerms
from scene4d.f4d.losses.detection import compute_detection_losses, select_training_boxes
from scene4d.f4d.losses.geometry import compute_geometry_losses
from scene4d.f4d.losses.occupancy import compute_occupancy_losses
from scene4d.f4d.losses.rendering import compute_rendering_losses
from scene4d.f4d.losses.weights import LossWeights
from scene4d.f4d.model import Foundation4D
from scene4d.f4d.optimisation import (
    MAX_CONSECUTIVE_SKIPS,
    GradientGuard,
    OptimizerConfig,
    SchedulerConfig,
    refresh_learning_rates,
)
from scene4d.f4d.prediction import Prediction
from scene4d.f4d.stages import Stage, get_required_labels
from scene4d.f4d.step_metrics import StepMetrics, sum_losses_by_task
from scene4d.f4d.training_data import TrainingData
from scene4d.io.driving import DrivingSample
from scene4d.io.files import wrap_read_errors
from scene4d.utils.errors import UserError

logger = logging.getLogger(__name__)

PAPER_TASK_WEIGHTS = {"geo": 1.0, "det": 0.1, "occ": 0.2, "gs": 4.0}
_SEED_MULTIPLIER = 0x9E3779B1  # 2**32 / golden ratio, which spreads consecutive seeds over the 32-bit range


class Foundation4DModule(LightningModule):
    """Trains and evaluates a `Foundation4D`. Use it with a `DrivingDataModule` and any `Trainer`.

    It logs `train/loss` at every batch, the loss terms every `log_every_n_steps` steps, and the metrics of each
    validation under their names in `metrics.json`, such as `depth/abs_rel`.

    Args:
        model: The network. `stage` freezes some of its parameters.
        evaluation: How validation windows are predicted and scored.
        stage: What is trained, at which learning rate and on which windows. By default every head is trained.
        loss_weights: The weight of each loss term within its task.
        task_weights: The weight of each task and extra head; 1 where it is not listed.
        learn_task_weights: Whether to scale the task weights by each task's learned uncertainty.
        seed: Seeds the noise of each training batch.
        optimizer: By default AdamW.
        scheduler: By default a linear warm-up and a cosine decay over the Trainer's steps.
        training_data: What `model` was trained on before.
    """

    def __init__(
        self,
        model: Foundation4D,
        evaluation: EvaluationConfig | None = None,
        stage: Stage = Stage(trains="all"),  # noqa: B008 (the configs are frozen)
        loss_weights: LossWeights = LossWeights(),  # noqa: B008
        task_weights: Mapping[str, float] = PAPER_TASK_WEIGHTS,
        learn_task_weights: bool = False,
        seed: int = 0,
        optimizer: OptimizerConfig = OptimizerConfig(),  # noqa: B008
        scheduler: SchedulerConfig = SchedulerConfig(),  # noqa: B008
        training_data: TrainingData | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.evaluation = evaluation or EvaluationConfig()
        self.stage = stage
        self.loss_weights = loss_weights
        self.seed = seed
        self.optimizer_config = optimizer
        self.scheduler_config = scheduler
        self.training_data = training_data or TrainingData()
        self.tasks = stage.select_tasks(model.tasks)
        self.extra_tasks = stage.select_tasks(model.extra_heads)
        trained_task_weights = {task: task_weights.get(task, 1.0) for task in (*self.tasks, *self.extra_tasks)}
        self.balance = TaskBalance(trained_task_weights, learn_task_weights)
        self.step_metrics = StepMetrics()
        self.gradient_guard = GradientGuard()
        self._graphed_loss: GraphedLoss | None = None
        self.evaluator: Evaluator | None = None
        self.metrics: dict[str, float] = {}  # of the last validation or test
        self.protocol: dict[str, Any] = {}
        stage.freeze_parameters(model)
        self.save_hyperparameters(
            {
                "stage": dataclasses.asdict(stage),
                "loss_weights": dataclasses.asdict(loss_weights),
                "task_weights": dict(task_weights),
                "learn_task_weights": learn_task_weights,
                "seed": seed,
            }
        )

    def forward(self, batch: DrivingSample) -> Prediction:
        """Run every head on a batch of windows."""
        return self.model(batch, poses=self.evaluation.poses, rig=self.evaluation.rig)

    def compute_losses(self, batch: DrivingSample) -> dict[str, LossTerms]:
        """Return each trained task's weighted loss terms. Gaussians are placed by the reference poses and tracks."""
        trains_gaussians = "gs" in self.tasks
        if trains_gaussians and batch.held_out is None:
            raise UserError("Training Gaussians needs batches with held-out frames, but batch.held_out is None.")
        detection_batch = batch.replace(boxes=select_training_boxes(batch, self.model.spec))
        heads = {*self.tasks, "geo"} if trains_gaussians else self.tasks
        prediction = self.model(detection_batch, tasks=heads, poses="reference" if trains_gaussians else "predicted")
        weights = self.loss_weights
        terms = {}
        with torch.autocast(batch.images.device.type, enabled=False):
            if "geo" in self.tasks:
                terms["geo"] = compute_geometry_losses(prediction.dense, prediction.pose_estimates, batch, weights)
            if "det" in self.tasks:
                terms["det"] = compute_detection_losses(
                    prediction.detections, prediction.denoising, detection_batch, weights
                )
            if "occ" in self.tasks:
                terms["occ"] = compute_occupancy_losses(prediction.occupancy, batch.occupancy, weights)
            if trains_gaussians:
                terms["gs"] = compute_rendering_losses(prediction, batch, weights)
            for name in self.extra_tasks:
                terms[name] = self.model.extra_heads[name].losses(prediction.extra[name].float(), batch)
        return terms

    def get_data_requirements(self) -> DataRequirements:
        """Return the windows and labels that `DrivingDataModule` must provide."""

        def make_window_config(tasks: tuple[str, ...]) -> WindowConfig:
            return WindowConfig(
                self.model.architecture.image_size,
                self.stage.window,
                self.stage.max_stride,
                labels=get_required_labels(tasks, self.model),
                hold_out="gs" in tasks,
            )

        return DataRequirements(
            train_windows=make_window_config(self.tasks),
            evaluation_windows=make_window_config(self.model.tasks),
            tasks=self.tasks,
            extra_labels={label for name in self.extra_tasks for label in self.model.extra_heads[name].labels},
            adapt_source=partial(
                self.training_data.adapt_source, model_spec=self.model.spec, architecture=self.model.architecture
            ),
        )

    def setup(self, stage: str) -> None:
        if self.trainer.strategy.root_device.type == "mps":
            raise UserError("Poses need float64, which Apple's MPS backend lacks. Use Trainer(accelerator='cpu').")
        if stage == "fit" and (dataset := self._get_train_dataset()) is not None:
            self.stage.freeze_parameters(self.model)  # another stage's module may share the model
            self.training_data = self.training_data.add_sources(dataset.sampled_sources)

    def configure_optimizers(self) -> Any:
        # A fused optimizer unscales float16 gradients itself, after they would have been clipped.
        optimizer = self.optimizer_config.build(self, self.stage, allow_fused=self.trainer.precision != "16-mixed")
        total_steps = self.trainer.estimated_stepping_batches
        total_steps = self.stage.steps if math.isinf(total_steps) else int(total_steps)
        return {"optimizer": optimizer, "lr_scheduler": self.scheduler_config.build(optimizer, total_steps)}

    def on_train_start(self) -> None:
        self.model.train()
        self.step_metrics.start(self.global_step)
        for scheduler_config in self.trainer.lr_scheduler_configs:
            refresh_learning_rates(scheduler_config.scheduler)
        if should_use_cuda_graph(self.model, self.tasks, self._find_cuda_graph_obstacle()):
            self._graphed_loss = GraphedLoss(self, self._compute_total_loss)

    def on_train_batch_start(self, batch: DrivingSample | UnreadableBatch, batch_idx: int) -> None:
        if isinstance(batch, UnreadableBatch):
            raise UserError(batch.message)
        # After resuming at a validation boundary, Lightning counts its one idle iteration as a logged step.
        self.trainer.fit_loop.epoch_loop._batches_that_stepped = self.global_step

    def training_step(self, batch: DrivingSample, batch_idx: int) -> Tensor:
        self._seed_batch()
        loss, values = (self._graphed_loss or self._compute_total_loss)(batch)
        self.step_metrics.add_batch(values, image_count=batch.times.numel())
        self.log("train/loss", loss, logger=False)
        return loss

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        norm = self.gradient_guard.process_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm == "value")
        self.step_metrics.set_step_values(
            {"train/gradient_norm": norm, "train/skipped_steps": self.gradient_guard.skipped_count}
        )

    def on_train_batch_end(self, outputs: Any, batch: DrivingSample, batch_idx: int) -> None:
        if not self.step_metrics.is_step_complete(self.trainer):
            return
        if self.step_metrics.is_logging_step(self.trainer):
            self._log_step_metrics()
        self.step_metrics.start_next_step(self.global_step)
        is_last_step = self.global_step == self.trainer.estimated_stepping_batches
        if is_last_step or self.global_step % MAX_CONSECUTIVE_SKIPS == 0:
            self.gradient_guard.raise_if_diverged()

    def on_train_end(self) -> None:
        self._graphed_loss = None  # frees its memory pool
        if (skipped_count := int(self.gradient_guard.skipped_count)) and self.trainer.is_global_zero:
            logger.warning("%d steps were skipped because their gradient was not finite.", skipped_count)

    def on_validation_start(self) -> None:
        self._start_evaluation(self.trainer.val_dataloaders)

    def validation_step(self, batch: DrivingSample | UnreadableBatch, batch_idx: int) -> ValidationOutput | None:  # type: ignore[override]
        assert self.evaluator is not None
        if isinstance(batch, DrivingSample):
            return self.evaluator.evaluate_batch(self.get_evaluation_model(), batch)
        if self.trainer.state.fn != "fit" and not self.evaluation.skip_unreadable:
            raise UserError(batch.message)
        logger.warning("Validation skips a window that cannot be read: %s", batch.message)
        self.evaluator.add_read_error(batch.message)
        return None

    def on_validation_epoch_end(self) -> None:
        assert self.evaluator is not None
        self.metrics = self.evaluator.compute_metrics()
        self.protocol = self.evaluator.protocol
        for name, value in sorted(self.metrics.items()):
            # Every rank holds the metrics of all windows, so the maximum over ranks is that value exactly.
            tensor = torch.tensor(value, dtype=torch.float64, device=self.device)
            self.log(name, tensor, reduce_fx="max", sync_dist=True)

    def on_test_start(self) -> None:
        self._start_evaluation(self.trainer.test_dataloaders)

    def test_step(self, batch: DrivingSample | UnreadableBatch, batch_idx: int) -> ValidationOutput | None:  # type: ignore[override]
        return self.validation_step(batch, batch_idx)

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()

    def predict_step(self, batch: DrivingSample | UnreadableBatch, batch_idx: int = 0) -> Prediction:
        if isinstance(batch, UnreadableBatch):
            raise UserError(batch.message)
        return self(batch)

    def get_evaluation_model(self) -> Foundation4D:
        """Return the model that validation runs."""
        return self.model

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        metadata = checkpoints.make_checkpoint_metadata(self.model, self.stage.window, self.training_data)
        checkpoint[checkpoints.METADATA_KEY] = metadata

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        path = Path(self.trainer.ckpt_path or "The checkpoint")
        stored = checkpoints.parse_lightning_checkpoint(checkpoint, path)
        stored.validate_labels(self.model.spec, path)
        dataset = self._get_train_dataset()
        if self.trainer.state.fn != "fit" or dataset is None:
            self.training_data = stored.training_data
            return
        self.training_data = stored.training_data.add_sources(dataset.sampled_sources)
        if epoch_length := count_epoch_batches(dataset, self.trainer):
            align_loop_progress(checkpoint, epoch_length, self.trainer.accumulate_grad_batches)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: Path | str,
        map_location: torch.device | str | None = None,
        *,
        extra_heads: ExtraHeads | None = None,
        strict: bool | None = True,
        weights_only: bool | None = True,
        **overrides: Any,
    ) -> Self:
        """Rebuild the module from a checkpoint, which is always read without unpickling code.

        Args:
            checkpoint_path: Anything that `read_checkpoint` accepts.
            map_location: The device to move the module to; by default the CPU.
            extra_heads: The user's own heads, which a checkpoint does not name.
            strict: Accepted for Lightning's signature; the model is built to fit the stored weights.
            weights_only: Accepted for Lightning's signature; only tensors and plain values are ever read.
            overrides: Arguments of the constructor that replace the stored ones.
        """
        path = resolve_checkpoint_path(checkpoint_path)
        stored = {} if path.is_dir() else checkpoints.read_tensors(path)
        checkpoint = (
            checkpoints.parse_lightning_checkpoint(stored, path) if stored else checkpoints.read_checkpoint(path)
        )
        with wrap_read_errors(path, "a scene4d checkpoint"):
            arguments = _parse_hyperparameters(stored.get("hyper_parameters", {}), checkpoint)
        module = cls(checkpoint.build_model(extra_heads).train(), **(arguments | overrides))
        stored_weights = stored.get("state_dict", {})
        balance_weights = {name: tensor for name, tensor in stored_weights.items() if name.startswith("balance.")}
        module.load_state_dict(balance_weights, strict=False)
        return module.to(map_location or "cpu")

    @classmethod
    def from_pretrained(cls, name_or_path: Path | str, **options: Any) -> Self:
        """Return `load_from_checkpoint` of a Hugging Face name or a `save_pretrained` directory, in eval mode."""
        return cls.load_from_checkpoint(name_or_path, **options).eval()

    def save_pretrained(self, directory: Path | str) -> None:
        """Write the model to `directory` as `config.json` and `model.safetensors`."""
        model = self.get_evaluation_model()
        checkpoint = checkpoints.Checkpoint(
            model.architecture, model.spec, model.tasks, self.stage.window, model.state_dict(), self.training_data
        )
        checkpoint.save_pretrained(directory)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_graphed_loss": None}  # a CUDA graph can be neither copied nor pickled

    def _compute_total_loss(self, batch: DrivingSample) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the loss, and the scalars to log by name. It never synchronises with the host."""
        terms = self.compute_losses(batch)
        loss = self.balance(terms)
        values = {f"loss/{task}/{name}": term for task in terms for name, term in terms[task].items()}
        values["loss/total"] = loss
        for task, log_variance in self.balance.log_variances.items():
            values[f"train/weight/{task}"] = (-log_variance.detach().squeeze()).exp()
        return loss, {name: value.detach() for name, value in values.items()}

    def _find_cuda_graph_obstacle(self) -> str | None:
        """Return the setting of the Trainer or subclass that rules out replaying the loss from a CUDA graph."""
        if any(isinstance(parameter, DTensor) for parameter in self.parameters()):
            return "trainer.strategy=fsdp"
        if self.trainer.precision == "16-mixed":
            return "trainer.precision=16-mixed"
        if torch.is_anomaly_enabled():
            return "trainer.detect_anomaly=true"
        if type(self).compute_losses is not Foundation4DModule.compute_losses:
            return "a subclass's compute_losses, which may depend on Python state"
        if any(isinstance(callback, BaseFinetuning) for callback in self.trainer.callbacks):  # type: ignore[attr-defined]
            return "a fine-tuning callback, which changes the trainable parameters"
        return None

    def _get_train_dataset(self) -> TrainingBatchDataset | None:
        datamodule = self.trainer.datamodule  # type: ignore[attr-defined]
        return datamodule.train_dataset if isinstance(datamodule, DrivingDataModule) else None

    def _seed_batch(self) -> None:
        """Seed torch by the batch's index in the stage, which depends on neither restarts nor the rank count."""
        batch_index = self.trainer.fit_loop.total_batch_idx * self.trainer.world_size + self.global_rank
        low_bits = (self.seed * _SEED_MULTIPLIER + batch_index) % 2**32  # the CPU generator reads only these
        torch.manual_seed((self.seed % 2**32) << 32 | low_bits)

    def _log_step_metrics(self) -> None:
        values = self.step_metrics.reduce(self.trainer)
        self.log_dict({name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()})
        task_losses = {task: torch.tensor(value) for task, value in sum_losses_by_task(values).items()}
        self.log_dict(task_losses, prog_bar=True, logger=False)
        if not self.step_metrics.is_lightning_logging_step(self.trainer):  # the last step, between two intervals
            for step_logger in self.loggers:
                step_logger.log_metrics(values, self.global_step - 1)

    def _start_evaluation(self, loader: Any) -> None:
        if not isinstance(loader, EvaluationLoader):
            raise UserError(f"Validation needs one loader of a DrivingDataModule, got {type(loader).__name__}.")
        self.evaluator = Evaluator(loader.windows.source, self.evaluation, self.training_data)


def _parse_hyperparameters(stored: dict[str, Any], checkpoint: checkpoints.Checkpoint) -> dict[str, Any]:
    """Return the constructor's arguments. Release 0.1.0 and `save_pretrained` store only the window length."""
    arguments = {
        name: value for name, value in stored.items() if name in ("task_weights", "learn_task_weights", "seed")
    }
    arguments["stage"] = Stage(**stored.get("stage", {"trains": "all", "window": checkpoint.window_length}))
    arguments["loss_weights"] = LossWeights(**stored.get("loss_weights", {}))
    arguments["training_data"] = checkpoint.training_data
    return arguments
