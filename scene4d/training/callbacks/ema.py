"""An exponential moving average (EMA) of the trainable weights."""

from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from scene4d.training.fsdp import gather_full_state, shard_like

_TRAINING_WEIGHTS_KEY = "ema_training_weights"


class ExponentialMovingAverage(Callback):
    """Averages the weights after each optimizer step. Validation, checkpoints and the trained model use the average.

    A checkpoint's `state_dict` is the average, and it also holds the optimizer's own weights, for resuming.
    Unlike Lightning's `EMAWeightAveraging`, it works under FSDP, never synchronises with the device, and corrects the
    bias towards the initial weights.
    """

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self._parameters: dict[str, Tensor] = {}
        self._other_weights: dict[str, Tensor] = {}  # the average, or the training weights while they are swapped
        self._restored_training_weights: dict[str, Tensor] = {}
        self._is_swapped = False
        self._averaged_step = 0

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._restored_training_weights = checkpoint.get(_TRAINING_WEIGHTS_KEY, {})

    @torch.no_grad()
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._parameters = {name: value for name, value in pl_module.named_parameters() if value.requires_grad}
        self._other_weights = {name: parameter.detach().clone() for name, parameter in self._parameters.items()}
        for name, weights in self._restored_training_weights.items():
            self._parameters[name].copy_(shard_like(weights, self._parameters[name]))
        self._restored_training_weights = {}
        self._is_swapped = False
        self._averaged_step = trainer.global_step

    @torch.no_grad()
    def on_train_batch_end(self, trainer: Trainer, *arguments: Any, **keywords: Any) -> None:
        if trainer.global_step == self._averaged_step:
            return
        self._averaged_step = trainer.global_step
        # As in Adam's bias correction, the average after step t is sum_k d^(t-k) w_k / sum_k d^(t-k), for k = 1..t.
        weight = (1 - self.decay) / (1 - self.decay**trainer.global_step)
        torch._foreach_lerp_(list(self._other_weights.values()), list(self._parameters.values()), weight)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._set_swapped(True)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._set_swapped(False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._set_swapped(True)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        other_weights = gather_full_state(self._other_weights, keep=trainer.is_global_zero)
        if self._is_swapped:
            checkpoint[_TRAINING_WEIGHTS_KEY] = other_weights
        else:
            checkpoint[_TRAINING_WEIGHTS_KEY] = {name: checkpoint["state_dict"][name] for name in other_weights}
            checkpoint["state_dict"].update(other_weights)

    @torch.no_grad()
    def _set_swapped(self, is_swapped: bool) -> None:
        if is_swapped == self._is_swapped:
            return
        for name, parameter in self._parameters.items():  # in place, since optimizers and CUDA graphs hold addresses
            parameter_copy = parameter.clone()
            parameter.copy_(self._other_weights[name])
            self._other_weights[name].copy_(parameter_copy)
        self._is_swapped = is_swapped
