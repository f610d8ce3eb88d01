"""The optimizer, its parameter groups, the learning rate schedule, and the handling of non-finite gradients."""

import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from scene4d.f4d.stages import Stage
from scene4d.utils.errors import UserError

MAX_CONSECUTIVE_SKIPS = 20
_WARMUP_FRACTION = 0.05
_MAX_WARMUP_STEPS = 2000
_ENCODER_PREFIX = "model.encoder."
_ENCODER_BLOCK = re.compile(r"model\.encoder\.vit\.blocks\.(\d+)\.")
_ENCODER_OUTPUT = re.compile(r"model\.encoder\.vit\.(norm|fc_norm|head)\.")


class DivergenceError(UserError):
    """Too many steps in a row were skipped. They do not count as progress, so they are not saved."""


def make_warmup_scheduler(
    optimizer: Optimizer,
    total_steps: int,
    decay: Literal["cosine", "linear", "constant"] = "cosine",
    warmup_steps: int | None = None,
    min_lr_ratio: float = 0.01,
) -> LambdaLR:
    """Return a schedule that multiplies a linear warm-up by a decay over `total_steps`.

    Args:
        optimizer: Its learning rates are the peaks of the schedule.
        total_steps: The step at which the decay reaches `min_lr_ratio`.
        decay: The shape of the decay.
        warmup_steps: By default 5% of `total_steps`, and at most 2,000.
        min_lr_ratio: The last learning rate as a fraction of the peak.
    """
    if warmup_steps is not None and warmup_steps < 0:
        raise UserError(f"scheduler.warmup_steps must be >= 0, got {warmup_steps}.")
    if not 0 <= min_lr_ratio <= 1:
        raise UserError(f"scheduler.min_lr_ratio must be between 0 and 1, got {min_lr_ratio}.")
    if warmup_steps is None:
        warmup_steps = min(math.ceil(_WARMUP_FRACTION * total_steps), _MAX_WARMUP_STEPS)
    warmup_length = max(warmup_steps, 1)

    # A closure, because LambdaLR would store the attributes of a callable object and so restore an old `total_steps`.
    def compute_factor(step: int) -> float:
        warmup_factor = min((step + 1) / warmup_length, 1)
        progress = min(step / max(total_steps, 1), 1)
        if decay == "constant":
            return warmup_factor
        remaining = (1 + math.cos(math.pi * progress)) / 2 if decay == "cosine" else 1 - progress
        return warmup_factor * (min_lr_ratio + (1 - min_lr_ratio) * remaining)

    return LambdaLR(optimizer, compute_factor)


@dataclass(frozen=True)
class OptimizerConfig:
    """How to build the optimizer.

    Attributes:
        factory: Called with the parameter groups, each of which has its `lr` and `weight_decay`.
        layer_decay: Layer-wise learning rate decay: each encoder block learns at this multiple of the next one's rate.
    """

    factory: Callable[..., Optimizer] = partial(torch.optim.AdamW, betas=(0.9, 0.95))  # noqa: RUF009
    layer_decay: float = 1.0

    def build(self, module: nn.Module, stage: Stage, allow_fused: bool = True) -> Optimizer:
        """Return an optimizer of the trainable parameters of `module`, fused if `factory` supports that."""
        parameter = inspect.signature(self.factory).parameters.get("fused")
        options = {"fused": allow_fused} if parameter is not None and parameter.default is None else {}
        return self.factory(make_parameter_groups(module, stage, self.layer_decay), **options)


@dataclass(frozen=True)
class SchedulerConfig:
    """How to build the learning rate scheduler.

    Attributes:
        factory: Called with the optimizer, and with `total_steps` if it has that parameter.
        interval: Whether the scheduler advances by step or by epoch.
        frequency: It advances once in this many intervals.
        monitor: The metric of a `ReduceLROnPlateau`.
    """

    factory: Callable[..., LRScheduler] = make_warmup_scheduler
    interval: Literal["step", "epoch"] = "step"
    frequency: int = 1
    monitor: str | None = None

    def build(self, optimizer: Optimizer, total_steps: int) -> dict[str, Any]:
        """Return Lightning's `lr_scheduler` config."""
        parameter = inspect.signature(self.factory).parameters.get("total_steps")
        needs_total_steps = parameter is not None and parameter.default in (None, parameter.empty)
        scheduler = self.factory(optimizer, **({"total_steps": total_steps} if needs_total_steps else {}))
        return {"scheduler": scheduler, "interval": self.interval, "frequency": self.frequency, "monitor": self.monitor}


def make_parameter_groups(module: nn.Module, stage: Stage, layer_decay: float = 1.0) -> list[dict[str, Any]]:
    """Group the trainable parameters of a module with a `model` by learning rate and weight decay.

    The order of the groups, which checkpoints depend on, is that of their first parameters.
    """
    names = [name for name, _ in module.named_parameters()]
    block_count = 1 + max((int(match[1]) for name in names if (match := _ENCODER_BLOCK.match(name))), default=-1)
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in module.named_parameters():
        if not parameter.requires_grad:
            continue
        rate_factor = 1.0
        if name.startswith(_ENCODER_PREFIX):
            rate_factor = stage.encoder_rate * layer_decay ** _count_layers_above(name, block_count)
        is_weight_matrix = parameter.ndim > 1 and name.endswith("weight")
        key = (rate_factor * stage.learning_rate, stage.weight_decay * is_weight_matrix)
        groups.setdefault(key, []).append(parameter)
    return [
        {"params": parameters, "lr": learning_rate, "weight_decay": weight_decay}
        for (learning_rate, weight_decay), parameters in groups.items()
    ]


def _count_layers_above(name: str, block_count: int) -> int:
    """Return the exponent of the layer-wise decay: 0 for the final norm, `block_count + 1` for the embeddings."""
    if match := _ENCODER_BLOCK.match(name):
        return block_count - int(match[1])
    return 0 if _ENCODER_OUTPUT.match(name) else block_count + 1


def refresh_learning_rates(scheduler: Any) -> None:
    """Recompute the rates of a restored `LambdaLR`, since an extended run has a longer schedule than the stored one."""
    if not isinstance(scheduler, LambdaLR):
        return
    schedules = zip(scheduler.optimizer.param_groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
    for group, peak_rate, compute_factor in schedules:
        group["lr"] = peak_rate * compute_factor(scheduler.last_epoch)


class GradientGuard:
    """Clips gradients, and skips a step whose gradient is not finite. With a fused optimizer it never synchronises.

    Ranks have averaged their gradients by then, so all of them skip the same steps.
    """

    def __init__(self) -> None:
        self.skipped_count = torch.zeros(())
        self._consecutive_count = torch.zeros(())
        self._max_consecutive_count = torch.zeros(())

    def process_gradients(self, optimizer: Optimizer, clip_value: float | None, clip_by_value: bool) -> Tensor:
        """Prepare the gradients for `optimizer.step()`, and return their norm before clipping."""
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
        is_sharded = isinstance(norm, DTensor)
        total_norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        is_skipped = (~total_norm.isfinite()).float()
        self.skipped_count = self.skipped_count + is_skipped
        self._consecutive_count = (self._consecutive_count + 1) * is_skipped
        self._max_consecutive_count = self._max_consecutive_count.to(is_skipped).maximum(self._consecutive_count)

        if optimizer.defaults.get("fused") and not is_sharded:
            # GradScaler's interface: a fused kernel changes neither weights nor state where `found_inf` is 1.
            optimizer.found_inf = is_skipped  # type: ignore[attr-defined]
        elif is_skipped:
            optimizer.zero_grad()
            return total_norm
        if clip_value and clip_by_value:
            nn.utils.clip_grad_value_(parameters, clip_value)
        elif clip_value:
            nn.utils.clip_grads_with_norm_(parameters, clip_value, norm)
        return total_norm

    def raise_if_diverged(self) -> None:
        """Raise if `MAX_CONSECUTIVE_SKIPS` steps in a row were skipped. This synchronises with the device."""
        if self._max_consecutive_count >= MAX_CONSECUTIVE_SKIPS:
            raise DivergenceError(
                f"{MAX_CONSECUTIVE_SKIPS} steps in a row had no finite gradient. "
                "Check the labels and stage.learning_rate."
            )
