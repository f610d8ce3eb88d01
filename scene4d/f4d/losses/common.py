"""Reductions that the losses share."""

from jaxtyping import Bool, Float
from torch import Tensor

LossTerms = dict[str, Float[Tensor, ""]]


def compute_masked_mean(values: Float[Tensor, "*shape"], mask: Bool[Tensor, "*shape"]) -> Float[Tensor, ""]:
    """Return the mean of `values` where the broadcast `mask` is True; a differentiable zero if it is nowhere True."""
    return values.where(mask, 0).sum() / mask.expand_as(values).sum().clamp(min=1)


def make_zero_loss(*outputs: Tensor | None) -> Float[Tensor, ""]:
    """Return the loss of `outputs` that have no labels: zero, with a zero gradient for each."""
    zeros = [output.flatten()[:0].sum().float() for output in outputs if output is not None]
    return sum(zeros[1:], zeros[0])
