"""CUDA graphs: a small network's kernel launches take longer than its arithmetic, and each launch needs the GIL."""

from collections.abc import Callable
from threading import Lock
from typing import Any

import torch
from torch import Tensor


class CudaGraphRunner:
    """Calls `function(tensor, *settings)`, on CUDA from a graph once the shape and `settings` repeat.

    The function must not synchronise with the GPU or copy to it. Only the latest graph is kept.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._signature: tuple | None = None
        self._capture: tuple[torch.cuda.CUDAGraph, Tensor, Tensor] | None = None

    def __call__(self, function: Callable[..., Tensor], tensor: Tensor, *settings: Any) -> Tensor:
        if not tensor.is_cuda:
            return function(tensor, *settings)
        with self._lock, torch.cuda.device(tensor.device), torch.inference_mode(False), torch.no_grad():
            signature = (tensor.shape, settings)
            if signature != self._signature:
                self._signature = signature
                self._capture = None
                return function(tensor, *settings)
            if self._capture is None:
                graph = torch.cuda.CUDAGraph()
                static_input = tensor.clone()
                function(static_input, *settings)  # warm-up: this thread cannot create library handles during capture
                with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                    static_output = function(static_input, *settings)
                self._capture = graph, static_input, static_output
            graph, static_input, static_output = self._capture
            static_input.copy_(tensor)
            graph.replay()
            return static_output.clone()
