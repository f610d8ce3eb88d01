"""The checkpoint from which a stage resumes, and the stops that save it first."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Timer

from scene4d.datamodules.driving.loaders import UnreadableBatch
from scene4d.f4d.optimisation import DivergenceError
from scene4d.training.fsdp import ShardedStrategy
from scene4d.utils import signals
from scene4d.utils.errors import UserError

logger = logging.getLogger(__name__)

STATE_KEY = "LatestCheckpoint"
_TEMPORARY_FILE_PATTERN = f".{'[0-9a-f]' * 32}.ckpt"  # what `atomic_write` leaves if it is killed


@dataclass
class TimeLimit:
    """`trainer.max_time`, shared by the stages of one start of a command. It runs from their first step."""

    duration_s: float
    start_time: float | None = None

    def start(self) -> None:
        """Start the clock, unless it is running."""
        if self.start_time is None:
            self.start_time = time.monotonic()

    def is_exceeded(self) -> bool:
        return self.start_time is not None and time.monotonic() - self.start_time >= self.duration_s


class LatestCheckpoint(Callback):
    """Keeps one checkpoint current: periodically, at the end, and before training stops for any reason.

    A stop signal, the time limit or unreadable data on any rank makes all ranks save and then raise.

    Args:
        path: The checkpoint, or None to stop without saving.
        every_n_steps: Save at multiples of this step count; 0 disables that.
        interval_s: Save when so many seconds have passed since the last save; None disables that.
        time_limit: Raise `RunStopped` when it is exceeded.
    """

    def __init__(
        self,
        path: Path | None,
        every_n_steps: int = 0,
        interval_s: float | None = None,
        time_limit: TimeLimit | None = None,
    ) -> None:
        self.path = path
        self.every_n_steps = every_n_steps
        self.interval_s = interval_s
        self.time_limit = time_limit
        self._first_step = 0
        self._saved_step = 0
        self._saved_time = 0.0
        self._has_consistent_state = False  # false before training, within an optimizer step, and while saving
        self._completed_step_limit: int | None = None

    @property
    def state_key(self) -> str:
        return STATE_KEY

    def state_dict(self) -> dict[str, Any]:
        """Store the step limit under which the stage ended. Early stopping ends it before that step."""
        return {"completed_step_limit": self._completed_step_limit}

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["callbacks"].pop(Timer.__qualname__, None)  # a restored Timer would stop every restart at once

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_step = trainer.global_step
        self._saved_step = trainer.global_step
        self._saved_time = time.monotonic()
        self._has_consistent_state = True
        signals.set_stop_handler(signals.request_stop)
        if self.time_limit:
            self.time_limit.start()
        if self.path and trainer.is_global_zero:
            for temporary_path in self.path.parent.glob(_TEMPORARY_FILE_PATTERN):
                temporary_path.unlink()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        # Here, unlike at the end of a batch, the previous step's validation has run.
        read_error = batch.message if isinstance(batch, UnreadableBatch) else None
        is_overdue = self.interval_s is not None and time.monotonic() - self._saved_time >= self.interval_s
        has_read_error, is_stop_requested, is_out_of_time, is_overdue = _reduce_any(
            trainer, read_error is not None, signals.stop_requested.is_set(), self._is_out_of_time(trainer), is_overdue
        )
        if has_read_error:
            self._save(trainer)
            raise UserError(f"{_gather_first_message(trainer, read_error)}{self._describe_saved_step()}")
        if batch_idx % trainer.accumulate_grad_batches:
            return
        is_periodic_step = self.every_n_steps > 0 and trainer.global_step % self.every_n_steps == 0
        if is_stop_requested or is_out_of_time or is_overdue or is_periodic_step:
            self._save(trainer)
        if is_stop_requested:
            raise signals.RunStopped
        if is_out_of_time:
            raise _make_time_limit_stop(trainer)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        self._has_consistent_state = False

    def on_train_batch_end(self, *arguments: Any, **keywords: Any) -> None:
        self._has_consistent_state = True

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_consistent_state = not trainer.sanity_checking

    def on_validation_batch_start(self, trainer: Trainer, *arguments: Any, **keywords: Any) -> None:
        # Several ranks finish the validation first: they score unequal numbers of windows, so cannot agree within it.
        if trainer.world_size == 1 and signals.stop_requested.is_set():
            raise signals.RunStopped

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        timers = [callback for callback in trainer.callbacks if isinstance(callback, Timer)]  # type: ignore[attr-defined]
        remaining_times = [timer.time_remaining() for timer in timers]
        is_timer_expired = any(remaining is not None and remaining <= 0 for remaining in remaining_times)
        is_stop_requested, is_timer_expired = _reduce_any(trainer, signals.stop_requested.is_set(), is_timer_expired)
        is_cut_short = is_timer_expired and trainer.global_step < trainer.estimated_stepping_batches
        if not is_cut_short:
            self._completed_step_limit = int(trainer.estimated_stepping_batches)
        self._save(trainer, force=True)
        if is_stop_requested:
            raise signals.RunStopped
        if is_cut_short:
            raise _make_time_limit_stop(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Save without the other ranks, which may not have failed. A second Ctrl-C ends the run without that."""
        is_sharded = isinstance(trainer.strategy, ShardedStrategy) and trainer.world_size > 1
        can_save = trainer.is_global_zero and self._has_consistent_state and not is_sharded
        has_unsaved_steps = trainer.global_step != self._saved_step
        is_worth_saving = has_unsaved_steps and not isinstance(exception, KeyboardInterrupt | DivergenceError)
        if self.path is None or not can_save or not is_worth_saving:
            return
        try:
            checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
            trainer.strategy.checkpoint_io.save_checkpoint(checkpoint, self.path)
        except Exception as error:  # the original exception is the one to report
            logger.warning("Step %d could not be saved to %s: %s", trainer.global_step, self.path, error)
        else:
            logger.info("Saved step %d to %s.", trainer.global_step, self.path)

    def _is_out_of_time(self, trainer: Trainer) -> bool:
        """As in Lightning, `min_steps` and `min_epochs` take precedence. Every start makes at least one step."""
        has_progressed = trainer.global_step > self._first_step and trainer.fit_loop._can_stop_early
        return self.time_limit is not None and has_progressed and self.time_limit.is_exceeded()

    def _save(self, trainer: Trainer, force: bool = False) -> None:
        if self.path is None or (trainer.global_step == self._saved_step and not force):
            return
        self._has_consistent_state = False
        trainer.save_checkpoint(self.path)
        self._has_consistent_state = True
        self._saved_step = trainer.global_step
        self._saved_time = time.monotonic()

    def _describe_saved_step(self) -> str:
        if self.path is None or not self._saved_step:
            return ""
        return f" Step {self._saved_step} is saved, and the same command resumes from it."


def is_stage_complete(checkpoint: dict[str, Any], step_limit: int) -> bool:
    """Return whether the stage that saved the Lightning `checkpoint` needs no more training under `step_limit`."""
    completed_step_limit = checkpoint.get("callbacks", {}).get(STATE_KEY, {}).get("completed_step_limit")
    return checkpoint["global_step"] >= step_limit or completed_step_limit == step_limit


def _make_time_limit_stop(trainer: Trainer) -> signals.RunStopped:
    step_limit = trainer.estimated_stepping_batches
    return signals.RunStopped(f"trainer.max_time elapsed at step {trainer.global_step} of {step_limit}.")


def _reduce_any(trainer: Trainer, *flags: bool) -> list[bool]:
    """Return for each flag whether it is set on any rank."""
    if trainer.world_size == 1:
        return list(flags)
    counts = trainer.strategy.reduce(torch.tensor(flags, device=trainer.strategy.root_device).int(), reduce_op="sum")
    return [count > 0 for count in counts.tolist()]


def _gather_first_message(trainer: Trainer, message: str | None) -> str:
    messages = [message] * trainer.world_size
    if trainer.world_size > 1:
        torch.distributed.all_gather_object(messages, message)
    return next(message for message in messages if message is not None)
