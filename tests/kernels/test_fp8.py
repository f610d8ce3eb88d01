import pytest
import torch
import torch.nn.functional as F

from scene4d.kernels import fp8_linear


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_relative_error_is_independent_of_token_magnitude(device):
    torch.manual_seed(0)
    inputs = torch.randn(3, 7, 256, device=device) * torch.logspace(-4, 5, 7, device=device)[:, None]
    inputs[0, 0] = 0
    weight = torch.randn(64, 256, device=device) / 16
    bias = 1e-4 * torch.randn(64, device=device)
    expected = F.linear(inputs.double(), weight.double(), bias.double())

    errors = (fp8_linear(inputs, weight, bias) - expected).norm(dim=-1) / expected.norm(dim=-1)

    assert errors.max() < 0.06  # three mantissa bits in each operand give about 0.037


@pytest.mark.gpu
def test_fused_gelu_quantises_like_the_reference():
    torch.manual_seed(0)
    inputs = torch.randn(64, 1536, device="cuda") * torch.logspace(-1, 2, 64, device="cuda")[:, None] - 1
    identity = torch.eye(1536, device="cuda")

    fused = fp8_linear(inputs, identity, gelu_first=True, backend="triton")
    unfused = fp8_linear(inputs, identity, gelu_first=True, backend="torch")

    assert (fused != unfused).float().mean() < 0.1
    assert ((fused - F.gelu(inputs)).norm(dim=1) / F.gelu(inputs).norm(dim=1)).max() < 0.04
