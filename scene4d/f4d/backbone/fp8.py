"""Transformer layers whose matrix products run in fp8 when `runtime.fp8` is set. Their parameters are unchanged."""

import torch
from timm.layers import GELU, Mlp
from torch import Tensor, nn

from scene4d.f4d.runtime import RuntimeConfigurable
from scene4d.kernels import fp8_linear
from scene4d.utils.errors import UserError


class Fp8Linear(RuntimeConfigurable, nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        if not self.runtime.fp8:
            return super().forward(inputs)
        if torch.is_grad_enabled():
            raise UserError("fp8=true is for inference: call the model under torch.no_grad().")
        return fp8_linear(inputs, self.weight, self.bias)


class Fp8Mlp(RuntimeConfigurable, Mlp):
    fc1: nn.Linear
    fc2: nn.Linear

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.runtime.fp8:
            return Mlp.forward(self, inputs)
        return fp8_linear(self.fc1(inputs), self.fc2.weight, self.fc2.bias, gelu_first=True)


def install_fp8_layers(block: nn.Module) -> None:
    """Change the class of each linear layer and GELU perceptron in `block`, in place."""
    for layer in block.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Fp8Linear
        elif type(layer) is Mlp and type(layer.act) in (nn.GELU, GELU) and type(layer.norm) is nn.Identity:
            layer.__class__ = Fp8Mlp
