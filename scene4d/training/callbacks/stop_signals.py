"""Handling of SIGTERM, SIGHUP and SIGINT inside a Trainer."""

from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from scene4d.utils import signals


class StopSignalHandler(Callback):
    """Raises `RunStopped` on a stop signal. `LatestCheckpoint` defers that during training.

    It replaces Lightning's SIGTERM handler, which starts a collective of its own and so can deadlock the ranks.
    """

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        signals.set_stop_handler(_raise_run_stopped)

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        signals.set_stop_handler(_raise_run_stopped)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            signals.set_stop_handler(_raise_run_stopped)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        signals.set_stop_handler(_raise_run_stopped)


def _raise_run_stopped(signal_number: int, frame: Any) -> None:
    is_first_request = not signals.stop_requested.is_set()
    signals.request_stop(signal_number, frame)
    if is_first_request:
        raise signals.RunStopped
