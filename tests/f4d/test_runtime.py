from functools import cache, partial

import pytest
import timm
import torch

from scene4d.f4d import runtime
from scene4d.f4d.backbone.encoder import Encoder
from scene4d.f4d.heads.dpt import Dpt
from scene4d.utils.errors import UserError
from tests.support import models
from tests.support.kernels import assert_close

ENCODER_OPTIONS = {"embed_dim": 64, "depth": 2, "num_heads": 2, "img_size": 56}


def compute_gradients(module, batch):
    torch.manual_seed(0)
    module.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, batch.images.is_cuda):
        module.balance(module.compute_losses(batch)).backward()
    return torch.cat([parameter.grad.flatten() for parameter in module.parameters()])


@pytest.mark.parametrize(
    ("device", "compiler", "tolerance"),
    [("cpu", "aot_eager", 1e-5), pytest.param("cuda", "inductor", 0.05, marks=pytest.mark.gpu)],
)
def test_compilation_and_activation_checkpointing_preserve_gradients(device, compiler, tolerance, monkeypatch):
    compile_full_graph = partial(torch.compile, backend=compiler, fullgraph=True, dynamic=False)
    monkeypatch.setattr(runtime, "_compile_function", cache(compile_full_graph))
    module = models.make_module(models.make_model(["geo", "det", "occ"]), "short").to(device)
    batch = models.make_batch(lens="ftheta").to(device)
    module.model.set_runtime(compile=False)
    expected = compute_gradients(module, batch)

    module.model.set_runtime(compile=True, recompute=True)
    actual = compute_gradients(module, batch)

    assert_close([actual], [expected], tolerance)
    addresses = [parameter.grad.data_ptr() for parameter in module.parameters()]
    assert len(set(addresses)) == len(addresses)  # clipping and accumulation work in place


@pytest.mark.parametrize("name", ["vit_small_patch14_reg4_dinov2", "eva02_tiny_patch14_224"])
def test_encoder_equals_timm(name):
    encoder = Encoder(name, ENCODER_OPTIONS).eval()
    images = torch.randint(256, (2, 3, 28, 56), dtype=torch.uint8)
    for parameter_name, parameter in encoder.named_parameters():
        if "gamma" in parameter_name:
            parameter.data.fill_(1)
    reference = timm.create_model(name, dynamic_img_size=True, **ENCODER_OPTIONS).eval()
    reference.load_state_dict(encoder.vit.state_dict())

    expected = reference.forward_features((images - encoder.mean) / encoder.std)[:, reference.num_prefix_tokens :]

    assert encoder.has_standard_blocks == ("dinov2" in name)
    torch.testing.assert_close(encoder(images).flatten(1, 2), expected)


def test_fp8_rounds_the_backbone_and_is_refused_in_training():
    model = models.make_model(["geo"]).eval()
    images = models.make_batch().images
    with torch.no_grad():
        exact = model.encode(images)
        model.set_runtime(fp8=True)
        assert 1e-5 < (model.encode(images) - exact).norm() / exact.norm() < 0.05
    with pytest.raises(UserError, match="for inference"):
        model.encode(images)


def test_dpt_output_is_the_same_with_and_without_gradients():
    decoder = Dpt(8, 16, 3)
    torch.nn.init.normal_(decoder.output.weight)
    inputs = (list(torch.randn(4, 2, 2, 3, 16)), torch.randn(2, 4, 6, 8), (28, 42))
    expected = decoder(*inputs)
    with torch.no_grad():
        torch.testing.assert_close(decoder(*inputs), expected)


def test_auto_compiles_only_on_a_gpu(monkeypatch):
    monkeypatch.setattr(runtime, "_compile_function", lambda _: lambda _: "compiled")
    run_function = partial(runtime.RuntimeConfig().run_function, lambda _: "eager", torch.nn.Linear(1, 1))
    assert run_function() == "eager"
    monkeypatch.setattr(runtime, "should_use_triton", lambda *_: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda _: True)
    assert run_function() == torch.no_grad()(run_function)() == "compiled"
