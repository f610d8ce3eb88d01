"""Dataclasses of tensors that are moved, indexed and stacked as a unit."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor


@dataclasses.dataclass
class TensorFields:
    """Base of a dataclass whose tensors share their leading dimensions. Other fields are passed through."""

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy with `function` applied to each tensor, also in nested `TensorFields` and dicts."""
        changes: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                changes[name] = function(value)
            elif isinstance(value, TensorFields):
                changes[name] = value.map(function)
            elif isinstance(value, dict):
                changes[name] = {key: function(tensor) for key, tensor in value.items()}
        return self.replace(**changes)

    def replace(self, **changes: Any) -> Self:
        """Return a shallow copy with the given fields replaced."""
        return dataclasses.replace(self, **changes)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        """Return a copy on `device`."""
        return self.map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """Return a copy in page-locked memory. PyTorch's data loader calls this."""
        return self.map(Tensor.pin_memory)

    def __getitem__(self, index: Any) -> Self:
        """Index the leading dimensions. Do not use `...`: the trailing dimensions differ between fields."""
        return self.map(lambda tensor: tensor[index])

    @classmethod
    def stack(cls, items: list[Self]) -> Self:
        """Stack along a new leading dimension. Fields that are not tensors come from the first item."""
        return cls._join_fields(items, torch.stack)

    @classmethod
    def cat(cls, items: list[Self]) -> Self:
        """Concatenate along the leading dimension. Fields that are not tensors come from the first item."""
        return cls._join_fields(items, torch.cat)

    @classmethod
    def _join_fields(cls, items: list[Self], join: Callable[[list[Tensor]], Tensor]) -> Self:
        changes: dict[str, Any] = {}
        for name, first_value in vars(items[0]).items():
            values = [getattr(item, name) for item in items]
            if isinstance(first_value, Tensor):
                changes[name] = join(values)
            elif isinstance(first_value, TensorFields):
                changes[name] = first_value._join_fields(values, join)
            elif isinstance(first_value, dict):
                changes[name] = {key: join([value[key] for value in values]) for key in first_value}
        return items[0].replace(**changes)


def make_constant_vector(like: Tensor, values: Iterable[float]) -> Tensor:
    """`like.new_tensor(values)` without a host-to-device copy, which is illegal while a CUDA graph is captured."""
    if like.is_cpu:
        return like.new_tensor(values)  # type: ignore[arg-type]
    return torch.stack([like.new_full((), value) for value in values])
