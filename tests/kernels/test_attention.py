import importlib.util
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from scene4d.kernels import packed_attention, rope_attention
from scene4d.kernels.attention import backends
from scene4d.utils.errors import UserError
from tests.support import equations
from tests.support.kernels import assert_close, compute_gradients, make_leaf_tensors, requires_interpreter

TOLERANCES = {torch.float32: 5e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
parametrize_backends = pytest.mark.parametrize(
    ("backend", "device", "dtype"),
    [
        pytest.param("sdpa", "cpu", torch.float32, id="reference"),
        pytest.param("triton", "cpu", torch.float32, id="interpreted-float32", marks=requires_interpreter),
        pytest.param("triton", "cpu", torch.float16, id="interpreted-float16", marks=requires_interpreter),
        pytest.param("triton", "cuda", torch.bfloat16, id="compiled-bfloat16", marks=pytest.mark.gpu),
    ],
)


def make_inputs(shape, device="cpu", dtype=torch.float32):
    """Return [qkv, *norm parameters] and positions, for `shape` = (batch, time, camera, token, heads, dim)."""
    torch.manual_seed(0)
    qkv = 2 * torch.randn(*shape[:4], 3, *shape[4:]) + 0.5
    norm_parameters = [offset + 0.3 * torch.randn(shape[-1]) for offset in (1, 0, 1, 0)]
    inputs = make_leaf_tensors([qkv], device, dtype) + make_leaf_tensors(norm_parameters, device)
    return inputs, torch.randint(38, (shape[3], 2), device=device)


def run_attention(inputs, positions, **options):
    return rope_attention(inputs[0], tuple(inputs[1:3]), tuple(inputs[3:]), positions, **options)


def assert_matches_equations(shape, grouping, backend, device, dtype):
    inputs, positions = make_inputs(shape, device, dtype)
    inputs_float64 = make_leaf_tensors(inputs, device, torch.float64)
    expected = equations.compute_attention(*inputs_float64, positions, grouping)

    actual = run_attention(inputs, positions, grouping=grouping, backend=backend)
    with torch.no_grad():
        inferred = run_attention(inputs, positions, grouping=grouping, backend=backend)

    assert actual.dtype == inferred.dtype == dtype
    assert_close([actual, inferred], [expected, expected], TOLERANCES[dtype])
    expected_gradients = compute_gradients([expected], inputs_float64)
    assert_close(compute_gradients([actual], inputs), expected_gradients, 3 * TOLERANCES[dtype])


def compute_softmax_attention(qkv):
    q, k, v = qkv.double().unbind(2)
    weights = (torch.einsum("bihd,bjhd->bhij", q, k) / q.shape[-1] ** 0.5).softmax(-1)
    return torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2)


def add_score_offset(qkv, offset):
    """Add 8 * `offset` to every q . k, through channel 0. The softmax is unchanged, but a naive one overflows."""
    qkv[:, :, 0, :, 0] = 8
    qkv[:, :, 1, :, 0] = offset


@parametrize_backends
@pytest.mark.parametrize("grouping", ["image", "view", "time"])
def test_each_grouping_matches_the_equations(backend, device, dtype, grouping):
    assert_matches_equations((2, 2, 3, 7, 2, 16), grouping, backend, device, dtype)


@parametrize_backends
@pytest.mark.parametrize("shape", [(1, 3, 1, 47, 1, 64), (1, 2, 1, 32, 3, 32)])
def test_partial_and_full_blocks_match_the_equations(backend, device, dtype, shape):
    assert_matches_equations(shape, "time", backend, device, dtype)


@parametrize_backends
def test_single_token_returns_its_value(backend, device, dtype):
    inputs, positions = make_inputs((1, 1, 3, 1, 2, 16), device, dtype)
    with torch.no_grad():
        actual = run_attention(inputs, positions, backend=backend)
    assert_close([actual], [inputs[0][..., 2, :, :].flatten(4)], 1e-6)


@parametrize_backends
@pytest.mark.parametrize("shape", [(0, 2, 2, 5, 2, 16), (1, 2, 2, 0, 2, 16)])
def test_empty_input_gives_empty_output(backend, device, dtype, shape):
    assert run_attention(*make_inputs(shape, device, dtype), backend=backend).shape == (*shape[:4], 32)


@pytest.mark.parametrize(
    ("device", "dtype", "compiler", "token_count", "head_dim"),
    [
        pytest.param("cpu", torch.float16, "aot_eager", 5, 16, marks=requires_interpreter),
        pytest.param("cuda", torch.bfloat16, "inductor", 5, 16, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, "inductor", 1100, 64, marks=pytest.mark.gpu),
    ],
)
def test_works_under_autocast_checkpointing_and_compilation(device, dtype, compiler, token_count, head_dim):
    torch.compiler.reset()
    inputs, positions = make_inputs((1, 2, 2, token_count, 2, head_dim), device)
    projection = torch.randn(head_dim, head_dim, device=device) / head_dim**0.5

    def run_block(qkv, *norm_parameters, backend="triton"):
        return run_attention([qkv @ projection, *norm_parameters], positions, grouping="time", backend=backend)

    def run_checkpointed_block(*tensors):
        return checkpoint(run_block, *tensors, use_reentrant=False)

    compiled_block = torch.compile(run_checkpointed_block, fullgraph=True, backend=compiler)
    with torch.autocast(device, dtype):
        actual = compiled_block(*inputs)
        expected = run_block(*inputs, backend="sdpa")
        with torch.no_grad():
            inferred = compiled_block(*inputs)

    assert_close([actual, inferred], [expected, expected], TOLERANCES[dtype])
    assert_close(compute_gradients([actual], inputs), compute_gradients([expected], inputs), 3 * TOLERANCES[dtype])


@parametrize_backends
def test_packed_attention_matches_softmax(backend, device, dtype):
    torch.manual_seed(0)
    qkv = torch.randn(2, 150, 3, 2, 32, device=device, dtype=dtype)
    assert_close([packed_attention(qkv, backend=backend)], [compute_softmax_attention(qkv)], TOLERANCES[dtype])


@parametrize_backends
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter warns of the overflow
@pytest.mark.parametrize(("key_scale", "offset"), [(1, -300), (1, 300), (8, 0), (30, 0), (1000, 0)])
def test_later_keys_may_score_far_above_the_first_block(key_scale, offset, backend, device, dtype):
    torch.manual_seed(0)
    qkv = torch.randn(1, 200, 3, 2, 64, device=device)
    qkv[:, 100:, 1] *= key_scale
    add_score_offset(qkv, offset)
    qkv = qkv.to(dtype)
    assert_close([packed_attention(qkv, backend=backend)], [compute_softmax_attention(qkv)], 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "grouping", "dtype"),
    [
        ((1, 1, 2, 1025, 3, 64), "image", torch.bfloat16),
        ((2, 3, 2, 683, 3, 64), "time", torch.bfloat16),
        ((1, 2, 4, 512, 9, 64), "view", torch.bfloat16),
        ((1, 2, 3, 1055, 16, 64), "time", torch.float16),
    ],
)
def test_long_groups_match_the_equations(shape, grouping, dtype):
    assert_matches_equations(shape, grouping, "auto", "cuda", dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(("key_scale", "offset"), [(1, 0), (1, -300), (1, 300), (8, 0), (30, 0)])
def test_long_groups_with_extreme_scores_match_softmax(key_scale, offset):
    torch.manual_seed(0)
    qkv = torch.randn(3, 2100, 3, 16, 64, device="cuda")
    qkv[1:, 100:, 1, ::2] *= key_scale
    add_score_offset(qkv, offset)
    inputs = make_leaf_tensors([qkv], "cuda", torch.bfloat16)
    inputs_float64 = make_leaf_tensors(inputs, "cuda", torch.float64)

    actual = packed_attention(*inputs)
    expected = compute_softmax_attention(*inputs_float64)

    assert_close([actual], [expected], 1e-2)
    # Channel 0 of Q has a true gradient of zero, so its computed gradient is 300 times the rounding error of the rest.
    actual_gradient = compute_gradients([actual], inputs)[0][..., 1:]
    expected_gradient = compute_gradients([expected], inputs_float64)[0][..., 1:]
    assert_close([actual_gradient], [expected_gradient], 6e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("token_count", [333, 1333])
def test_fp8_queries_and_keys_are_close_to_bfloat16(token_count):
    inputs, positions = make_inputs((1, 2, 2, token_count, 4, 64), "cuda", torch.bfloat16)
    with torch.no_grad():
        expected = run_attention(inputs, positions, grouping="time").float()
        actual = run_attention(inputs, positions, grouping="time", fp8=True).float()
    assert (actual - expected).norm() < 0.08 * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_other_dtypes_match_the_equations(dtype):
    assert_matches_equations((1, 2, 2, 333, 16, 64), "view", "auto", "cuda", dtype)


@pytest.mark.gpu
def test_xformers_backend_matches_the_equations():
    if not importlib.util.find_spec("xformers"):
        pytest.skip("needs the xformers extra")
    assert_matches_equations((1, 2, 2, 333, 16, 64), "view", "xformers", "cuda", torch.bfloat16)


@pytest.mark.gpu
def test_offsets_beyond_32_bits_do_not_overflow():
    inputs, positions = make_inputs((1, 1, 6, 1375, 16, 64), "cuda", torch.bfloat16)
    repeated_inputs = [inputs[0].detach().repeat(1, 88, 1, 1, 1, 1, 1).requires_grad_(), *inputs[1:]]
    assert repeated_inputs[0].numel() > 2**31
    expected = run_attention(inputs, positions, backend="sdpa")

    actual = run_attention(repeated_inputs, positions)[:, -1:]
    with torch.no_grad():
        assert_close([actual, run_attention(repeated_inputs, positions)[:, -1:]], [expected, expected], 2e-2)

    actual_gradient = compute_gradients([actual], repeated_inputs)[0][:, -1:]
    assert_close([actual_gradient], compute_gradients([expected], inputs)[:1], 6e-2)


@pytest.mark.parametrize(("hip_version", "major", "expected"), [(None, 9, True), (None, 8, False), ("6.4", 9, False)])
def test_softmax_kernels_are_selected_only_on_hopper(hip_version, major, expected, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip_version)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    q = SimpleNamespace(is_cuda=True, device=0, shape=(1, 2048, 16, 64), element_size=lambda: 2)
    assert backends.supports_inference(q) == backends.supports_training(q) == expected


def test_invalid_arguments_are_named_in_the_error():
    inputs, positions = make_inputs((1, 1, 1, 3, 1, 24))
    with pytest.raises(UserError, match="Unknown grouping"):
        run_attention(inputs, positions, grouping="frame")
    with pytest.raises(UserError, match="got 24"):
        run_attention(inputs, positions, backend="triton")
    with pytest.raises(UserError, match="needs a CUDA device"):
        run_attention(inputs, positions, backend="xformers")
    with pytest.raises(ValueError, match=r"positions must have shape \[3, 2\]"):
        run_attention(inputs, positions[:2])
