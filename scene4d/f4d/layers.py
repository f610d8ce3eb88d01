"""Small layers and encodings that several parts of the model use."""

import torch
from jaxtyping import Float
from torch import Tensor, nn


def make_mlp(input_width: int, hidden_width: int, output_width: int, near_zero: bool = False) -> nn.Sequential:
    """Build a two-layer perceptron. With `near_zero`, its initial output is close to zero."""
    output_layer = nn.Linear(hidden_width, output_width)  # created first: the order fixes the seeded weights
    hidden_layer = nn.Linear(input_width, hidden_width)
    if near_zero:
        initialise_near_zero(output_layer)
    return nn.Sequential(hidden_layer, nn.GELU(), output_layer)


def initialise_near_zero(layer: nn.Linear | nn.Conv2d, bias: float = 0.0) -> nn.Module:
    """Make `layer` output about `bias`, and return it. Unlike zero weights, small ones pass gradients back."""
    nn.init.normal_(layer.weight, std=1e-3)
    if layer.bias is not None:
        nn.init.constant_(layer.bias, bias)
    return layer


def make_conv_block(input_channels: int, output_channels: int) -> nn.Sequential:
    """Build convolution, group norm and GELU. Unlike batch norm, this is independent of batch size and rank count."""
    convolution = nn.Conv2d(input_channels, output_channels, 3, padding=1)
    return nn.Sequential(convolution, nn.GroupNorm(4, output_channels), nn.GELU())


def encode_fourier(values: Float[Tensor, "*batch n"], octaves: int) -> Float[Tensor, "*batch n*2*octaves"]:
    """Return sin(2^k x) and cos(2^k x) for k < `octaves`, for values x of about -1..1."""
    frequencies = 2.0 ** torch.arange(octaves, device=values.device)
    angles = (values[..., None] * frequencies).flatten(-2)
    return torch.cat([angles.sin(), angles.cos()], -1)


def disable_autocast(tensor: Tensor) -> torch.autocast:
    """Return a context in which operations on the device of `tensor` keep their input types."""
    return torch.autocast(tensor.device.type, enabled=False)
