"""The compression of stored windows."""

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from scene4d.f4d.clips.compression import compress_bytes, decompress_bytes
from scene4d.f4d.clips.store import GAUSSIAN_ENCODINGS, MAP_ENCODINGS, StoredWindow
from scene4d.f4d.heads.gaussians import downsample_colours
from scene4d.utils.errors import UserError

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SHAPES = st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9))
EXACT_ENCODINGS = [*MAP_ENCODINGS.values(), GAUSSIAN_ENCODINGS["scales"], GAUSSIAN_ENCODINGS["opacities"]]


def run_round_trip(encoding, maps):
    residuals = decompress_bytes(compress_bytes(encoding.encode(maps).cpu()))
    return encoding.decode(residuals.to(maps.device), maps.shape[:3])


@pytest.mark.parametrize("device", DEVICES)
@given(encoding=st.sampled_from(EXACT_ENCODINGS), shape=SHAPES, seed=st.integers(0, 99))
def test_any_finite_bit_pattern_survives(device, encoding, shape, seed):
    shape += (encoding.channel_count,) if encoding.channel_count else ()
    bits = torch.randint(-(2**15), 2**15, shape, generator=torch.Generator().manual_seed(seed)).to(device)
    maps = bits.byte() if encoding.dtype == torch.uint8 else bits.short().view(torch.float16).nan_to_num()
    assert torch.equal(run_round_trip(encoding, maps), maps)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("field", ["rotations", "colours", "normals"])
def test_fixed_point_fields_are_within_half_a_step(device, field):
    encoding = GAUSSIAN_ENCODINGS[field]
    maps = 2.4 * torch.rand(2, 30, 40, encoding.channel_count, generator=torch.Generator().manual_seed(0)) - 1.2
    assert (run_round_trip(encoding, maps.to(device)).cpu() - maps).abs().max() <= 1 / 2048


def test_window_holds_the_models_outputs(clip, ground_truth):
    window, row = clip.get_window_and_row(8)
    expected_colours = downsample_colours(ground_truth.images[8])
    is_foreground = ground_truth.depth[8] > 0

    depth_maps = clip.read_depth_maps(8)

    assert torch.equal(depth_maps.depth[0][is_foreground], ground_truth.depth[8][is_foreground].half().float())
    assert torch.equal(depth_maps.semantics[0][is_foreground], ground_truth.semantics[8][is_foreground])
    assert torch.equal(clip.read_images(8), (255 * expected_colours).round().byte())
    assert torch.equal(clip.read_occupancy(8), ground_truth.occupancy[8])
    assert (window.read_gaussians(row).colours - expected_colours).abs().max() <= 1 / 2048


def test_changed_byte_of_a_map_is_reported(clip, tmp_path):
    window = clip.windows[0]
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(window.path).items()}
    tensors["depth.1"][len(tensors["depth.1"]) // 2] ^= 1
    StoredWindow.write(tmp_path / "damaged.safetensors", tensors, window.metadata)

    with pytest.raises(UserError, match=r"damaged\.safetensors is truncated, damaged"):
        StoredWindow(tmp_path / "damaged.safetensors").read_depth_maps(slice(1, 2))
