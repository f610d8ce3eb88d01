import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from scene4d.datamodules.driving.majority_vote import compute_majority_label
from scene4d.datamodules.driving.pixels import rasterise_nearest_depth, read_image, resize_labels
from scene4d.utils.errors import UserError


@pytest.mark.parametrize("stored_size", [(320, 176), (330, 182)])
def test_reduced_decoding_keeps_the_geometry(tmp_path, stored_size):
    path = tmp_path / "gradient.jpg"
    x, y = np.meshgrid(*((np.arange(side) + 0.5) / side for side in stored_size))
    Image.fromarray((np.stack([x, y, x], -1) * 255).round().astype(np.uint8)).save(path, quality=100)
    image = read_image(path, (20, 36)).float()
    np.testing.assert_allclose(image[0].mean(0)[1:-1], ((np.arange(36) + 0.5) / 36 * 255)[1:-1], atol=1)
    np.testing.assert_allclose(image[1].mean(1)[1:-1], ((np.arange(20) + 0.5) / 20 * 255)[1:-1], atol=1)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(UserError, match=r"gradient\.jpg"):
        read_image(path, (20, 36))


def test_16_bit_image_keeps_its_brightness(tmp_path):
    Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)).save(tmp_path / "grey.png")
    assert read_image(tmp_path / "grey.png", (4, 4)).unique().tolist() == [100]


def test_labels_are_sampled_at_pixel_centres():
    assert resize_labels(torch.arange(9)[None], (1, 3)).tolist() == [[1, 4, 7]]
    pixels = torch.tensor([[0.4, 0.0], [-0.4, 0.2], [1.6, 0.0]])
    assert rasterise_nearest_depth(pixels, torch.tensor([5.0, 3.0, 9.0]), (1, 3)).tolist() == [[3, 0, 9]]


@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from([0, 1, 7, 255]))))
def test_majority_label_matches_bincount(votes):
    group_ids, labels = np.array(votes, np.int64).reshape(-1, 2).T
    expected = {group_id: np.bincount(labels[group_ids == group_id]).argmax() for group_id in group_ids}
    assert dict(zip(*compute_majority_label(group_ids, labels), strict=True)) == expected
