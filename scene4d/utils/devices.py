"""Selection of the device that the networks and kernels run on."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch

from scene4d.utils.errors import UserError

Device = torch.device | str


def resolve_device(device: Device = "auto") -> torch.device:
    """Return `device` with its index resolved, or raise a UserError. `auto` is CUDA if available, else the CPU."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        parsed_device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise UserError(f"Unknown device '{device}' cannot be used. Choose auto, cpu, cuda or cuda:N.") from error
    if parsed_device.type == "cuda" and (parsed_device.index or 0) >= torch.cuda.device_count():
        raise UserError(f"device={device} cannot be used: PyTorch finds {torch.cuda.device_count()} CUDA devices.")
    try:
        return torch.empty(0, device=parsed_device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"device={device} cannot be used: {str(error).splitlines()[0]}") from error


def resolve_devices(devices: Sequence[Device]) -> list[torch.device]:
    """Resolve each of `devices`. A single `auto` stands for every visible GPU, or else the CPU."""
    if list(devices) == ["auto"] and torch.cuda.device_count() > 1:
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [resolve_device(device) for device in devices]


def use_device(device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which a CUDA `device` is the thread's current one, on which Triton launches its kernels."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def make_side_stream_context(device: torch.device) -> Callable[[], AbstractContextManager[object]]:
    """Return a factory of contexts in which a thread's work on `device` does not queue behind other threads'."""
    return partial(torch.cuda.stream, torch.cuda.Stream(device)) if device.type == "cuda" else nullcontext


def has_spare_memory(device: torch.device, byte_count: int) -> bool:
    """Return whether `byte_count` more would have fitted at this process's peak on `device`. True for the CPU."""
    if device.type != "cuda":
        return True
    available_bytes = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return torch.cuda.max_memory_allocated(device) + byte_count <= available_bytes
