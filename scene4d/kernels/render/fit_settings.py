"""The optimiser settings of `fit_gaussians`, which both of its implementations read."""

from typing import NamedTuple


class Fitting(NamedTuple):
    """Adam's settings. It optimises means / `unit`, quaternions, log-scales, opacity logits and colours."""

    steps: int
    rates: tuple[float, float, float, float, float]  # learning rates, in that order; a first of 0 fixes the means
    depth_weight: float = 1.0  # of the depth term in the loss
    unit: float = 1.0  # metres
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
