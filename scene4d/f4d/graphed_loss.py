"""The training loss and its gradients as one CUDA graph, which removes Python from a small model's step."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from scene4d.f4d.losses.detection import get_padded_box_count
from scene4d.f4d.model import Foundation4D
from scene4d.f4d.runtime import require_static_shapes
from scene4d.io.driving import DrivingSample
from scene4d.kernels.dispatch import should_use_triton
from scene4d.utils.errors import UserError

LossFunction = Callable[[DrivingSample], tuple[Tensor, dict[str, Tensor]]]  # the total, and named scalars to log
_MAX_GRAPH_COUNT = 32  # batches of further shapes run eagerly


def should_use_cuda_graph(model: Foundation4D, tasks: Collection[str], obstacle: str | None = None) -> bool:
    """Return whether to train `tasks` through `GraphedLoss`, according to `model.runtime.cuda_graph`.

    `obstacle` names a setting of the caller's that rules a graph out, if there is one.
    """
    if not should_use_triton("auto", next(model.parameters())):
        obstacle = "a device without CUDA and Triton"
    elif model.extra_heads:
        obstacle = "extra_heads, whose code may depend on Python state"
    elif "gs" in tasks:
        obstacle = "the task gs, whose rasteriser synchronises with the host"
    if obstacle and model.runtime.cuda_graph is True:
        raise UserError(f"model.cuda_graph=true is not possible with {obstacle}. Use model.cuda_graph=auto.")
    return bool(model.runtime.cuda_graph) and not obstacle


@dataclass
class _CapturedStep:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Tensor  # the total loss, then the named scalars
    names: list[str]
    has_gradient: list[bool]


class GraphedLoss:
    """Calls `compute_loss` like a function, but replays its forward and backward pass from a CUDA graph.

    There is one graph per batch shape. The returned loss delivers the precomputed gradients when it is
    backpropagated, so gradient accumulation and DDP work as usual. Backpropagate it before the next call.
    `compute_loss` must not synchronise with the host, nor depend on Python state that changes between steps.
    """

    def __init__(self, module: nn.Module, compute_loss: LossFunction) -> None:
        """`module` holds every parameter that `compute_loss` uses. They must stay at their addresses."""
        self._compute_loss = compute_loss
        self._differentiator = _Differentiator(module, compute_loss)
        named_parameters = self._differentiator.named_parameters()
        self._parameters = {name: parameter for name, parameter in named_parameters if parameter.requires_grad}
        self._gradients = [torch.empty_like(parameter) for parameter in self._parameters.values()]
        self._steps: dict[str, _CapturedStep] = {}
        self._memory_pool = torch.cuda.graph_pool_handle()  # shared, since only one graph runs at a time
        self._stream = torch.cuda.Stream()

    def __call__(self, batch: DrivingSample) -> tuple[Tensor, dict[str, Tensor]]:
        if batch.boxes is not None:  # the largest count that `select_training_boxes` pads to the same size
            batch = batch.replace(boxes=batch.boxes.pad(get_padded_box_count(batch.boxes) - 1))
        signature = repr(batch.map(_describe_tensor))
        if signature not in self._steps:
            if len(self._steps) >= _MAX_GRAPH_COUNT:
                return self._compute_loss(batch)
            with torch.random.fork_rng([batch.images.device]):
                self._steps[signature] = self._capture_step(batch.map(Tensor.clone))
        step = self._steps[signature]
        torch._foreach_copy_(step.inputs, _list_tensors(batch))
        step.graph.replay()
        loss, *values = step.outputs.clone().unbind()
        gradients = [value if used else None for value, used in zip(self._gradients, step.has_gradient, strict=True)]
        loss = _AttachGradients.apply(loss, gradients, *self._parameters.values())
        return loss, dict(zip(step.names, values, strict=True))

    def _capture_step(self, batch: DrivingSample) -> _CapturedStep:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._run_step(batch)  # compiles and autotunes kernels, which is not allowed during capture
        graph = torch.cuda.CUDAGraph()
        # "thread_local" lets the data loader's thread pin memory during capture.
        with torch.cuda.graph(graph, self._memory_pool, self._stream, capture_error_mode="thread_local"):
            outputs, names, has_gradient = self._run_step(batch)
        return _CapturedStep(graph, _list_tensors(batch), outputs, names, has_gradient)

    def _run_step(self, batch: DrivingSample) -> tuple[Tensor, list[str], list[bool]]:
        # New leaves on the same memory: the parameters' own autograd nodes belong to a stream outside the capture.
        leaves = {name: parameter.detach().requires_grad_() for name, parameter in self._parameters.items()}
        arguments = (batch, list(leaves.values()))
        loss, values, gradients = torch.func.functional_call(self._differentiator, leaves, arguments)
        has_gradient = [gradient is not None for gradient in gradients]
        destinations = [buffer for buffer, used in zip(self._gradients, has_gradient, strict=True) if used]
        torch._foreach_copy_(destinations, [gradient for gradient in gradients if gradient is not None])
        outputs = torch.stack([value.detach().float() for value in (loss, *values.values())])
        return outputs, list(values), has_gradient


class _Differentiator(nn.Module):
    """Runs both passes in one `forward`, so that activation checkpointing also sees substituted parameters."""

    def __init__(self, module: nn.Module, compute_loss: LossFunction) -> None:
        super().__init__()
        self.module = module
        self.compute_loss = compute_loss

    def forward(self, batch: DrivingSample, parameters: list[Tensor]) -> tuple[Tensor, dict[str, Tensor], Any]:
        with require_static_shapes():
            loss, values = self.compute_loss(batch)
        with torch.autocast("cuda", enabled=False):
            gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
        torch.clear_autocast_cache()  # cached casts would outlive the capture that computes them
        return loss, values, gradients


class _AttachGradients(torch.autograd.Function):
    """Returns `loss`, with the given gradients as its derivative by the parameters."""

    @staticmethod
    def forward(context: Any, loss: Tensor, gradients: list[Tensor | None], *parameters: Tensor) -> Tensor:
        context.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        present = [gradient for gradient in context.gradients if gradient is not None]
        scaled = iter(torch._foreach_mul(present, upstream[0]))
        return None, None, *(None if gradient is None else next(scaled) for gradient in context.gradients)


def _describe_tensor(tensor: Tensor) -> Any:
    return tensor.shape, tensor.dtype


def _list_tensors(batch: DrivingSample) -> list[Tensor]:
    tensors = []

    def collect_tensor(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    batch.map(collect_tensor)
    return tensors
