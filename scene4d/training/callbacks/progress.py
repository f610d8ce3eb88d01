"""The default progress bar."""

import sys
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import ProgressBar
from tqdm import tqdm

_TERMINAL_REFRESH_S = 0.2
_LOG_FILE_REFRESH_S = 10.0


class StepProgressBar(ProgressBar):
    """One bar over all the optimizer steps of a stage, where Lightning's count the batches of an epoch."""

    def __init__(self) -> None:
        super().__init__()
        self._is_enabled = True
        self._training_bar: tqdm | None = None
        self._evaluation_bar: tqdm | None = None

    def disable(self) -> None:
        self._is_enabled = False

    def enable(self) -> None:
        self._is_enabled = True

    def print(self, *arguments: Any, sep: str = " ", **keywords: Any) -> None:
        if self._is_enabled:
            tqdm.write(sep.join(map(str, arguments)), **keywords)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        description = f"stage {pl_module.stage.name}" if hasattr(pl_module, "stage") else "training"
        self._training_bar = self._create_bar(description, trainer.estimated_stepping_batches, trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, *arguments: Any, **keywords: Any) -> None:
        if self._training_bar is not None and self._is_enabled:
            self._training_bar.set_postfix(trainer.progress_bar_metrics, refresh=False)
            self._training_bar.update(trainer.global_step - self._training_bar.n)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _close_bar(self._training_bar)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        batch_counts = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        self._evaluation_bar = self._create_bar("validating", sum(batch_counts))  # type: ignore[arg-type]

    def on_validation_batch_end(self, *arguments: Any, **keywords: Any) -> None:
        if self._evaluation_bar is not None:
            self._evaluation_bar.update()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _close_bar(self._evaluation_bar)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluation_bar = self._create_bar("testing", sum(trainer.num_test_batches))

    on_test_batch_end = on_validation_batch_end
    on_test_end = on_validation_end

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # Closing the bars gives the error message a line of its own.
        _close_bar(self._evaluation_bar)
        _close_bar(self._training_bar)

    def _create_bar(self, description: str, total: float, initial: int = 0) -> tqdm:
        return tqdm(
            desc=description,
            total=total,
            initial=initial,
            disable=not self._is_enabled,
            mininterval=_TERMINAL_REFRESH_S if sys.stderr.isatty() else _LOG_FILE_REFRESH_S,
            dynamic_ncols=True,
        )


def _close_bar(bar: tqdm | None) -> None:
    if bar is not None:
        bar.close()
