"""Runtime settings of the model: they change its speed and memory use, not its weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from scene4d.kernels.dispatch import should_use_triton
from scene4d.utils.errors import make_unknown_choice_error

_MAX_GRAPHS_PER_FUNCTION = 64  # they differ by grouping, shape, stage and precision
_static_shapes_required = ContextVar("static_shapes_required", default=False)
_ATTENTION_OPERATORS = [
    torch.ops.scene4d.attend.default,
    torch.ops.aten._scaled_dot_product_cudnn_attention.default,
    torch.ops.aten._scaled_dot_product_flash_attention.default,
    torch.ops.aten._scaled_dot_product_efficient_attention.default,
]


@dataclass(frozen=True)
class RuntimeConfig:
    attention: str = "auto"
    recompute: bool = False  # activation checkpointing
    compile: bool | Literal["auto"] = "auto"
    fp8: bool = False  # for the backbone's matrix products, at inference
    cuda_graph: bool | Literal["auto"] = False  # for the training step; see `graphed_loss`

    def __post_init__(self) -> None:
        for name, value in (("compile", self.compile), ("cuda_graph", self.cuda_graph)):
            if value not in (True, False, "auto"):
                raise make_unknown_choice_error(f"choice of {name}", value, ("auto", "true", "false"))

    def run_function(self, function: Callable[..., Any], module: nn.Module, *inputs: Any) -> Any:
        """Call `function(module, *inputs)`, compiled if enabled. Modules of one class share compiled graphs."""
        if self._should_compile(module):
            function = _compile_function(function)
        return function(module, *inputs)

    def run_block(self, function: Callable[..., Tensor], block: nn.Module, tokens: Tensor, *inputs: Any) -> Tensor:
        """Call a transformer block like `run_function`, with activation checkpointing if enabled.

        A compiled block saves its attention outputs and recomputes everything else.
        """
        if self.recompute and tokens.requires_grad and torch.is_grad_enabled():
            if self._should_compile(block):
                return _compile_function(_checkpoint_except_attention)(function, block, tokens, *inputs)
            return checkpoint(function, block, tokens, *inputs, use_reentrant=False)
        if self._should_compile(block) and not block.training:  # one graph for any number of images
            for dimension in range(tokens.ndim - 2):
                torch._dynamo.maybe_mark_dynamic(tokens, dimension)
        return self.run_function(function, block, tokens, *inputs)

    def _should_compile(self, module: nn.Module) -> bool:
        if self.compile != "auto":
            return self.compile
        return should_use_triton("auto", next(module.parameters())) and torch.cuda.is_bf16_supported(False)


class RuntimeConfigurable(nn.Module):
    """A module whose `runtime` is set by `Foundation4D.set_runtime`."""

    runtime = RuntimeConfig(compile=False)


def _checkpoint_except_attention(function: Callable[..., Tensor], *inputs: Any) -> Tensor:
    make_contexts = partial(create_selective_checkpoint_contexts, _ATTENTION_OPERATORS)
    return checkpoint(function, *inputs, use_reentrant=False, context_fn=make_contexts)


@cache
def _compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile with static shapes: a dynamic graph that replaced a static one within a step breaks recomputation."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MAX_GRAPHS_PER_FUNCTION)
    torch._dynamo.config.optimize_ddp = False  # DDP would split graphs that are already as small as one block
    return torch.compile(function, dynamic=False)


@contextmanager
def require_static_shapes() -> Iterator[None]:
    """Within this context the losses use no shape that depends on tensor values, as CUDA graph capture requires."""
    token = _static_shapes_required.set(True)
    try:
        yield
    finally:
        _static_shapes_required.reset(token)


def is_static_shape_required() -> bool:
    return _static_shapes_required.get()
