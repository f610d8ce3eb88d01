import itertools
import math

import pytest
import torch

from tests.support.kernels import requires_interpreter

binning = pytest.importorskip("scene4d.kernels.binning")
counting_sort = pytest.importorskip("scene4d.kernels.counting_sort")
parametrize_devices = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=requires_interpreter), pytest.param("cuda", marks=pytest.mark.gpu)]
)


def make_random_boxes(count, grid_shape, max_side):
    """Return boxes as `store_tile_box` writes them, some of them empty, and the Gaussians of each tile."""
    torch.manual_seed(0)
    corners = (torch.rand(count, 3) * torch.tensor(grid_shape)).int()
    sides = torch.minimum(torch.randint(max_side + 1, (count, 3)), torch.tensor(grid_shape) - corners)
    strides = torch.tensor([grid_shape[1] * grid_shape[2], grid_shape[2], 1])
    members = [[] for _ in range(math.prod(grid_shape))]
    for gaussian, (corner, side) in enumerate(zip(corners.tolist(), sides.tolist(), strict=True)):
        for x, y, z in itertools.product(*(range(low, low + size) for low, size in zip(corner, side, strict=True))):
            members[(x * grid_shape[1] + y) * grid_shape[2] + z].append(gaussian)
    return torch.stack([sides.prod(1), (corners * strides).sum(1), sides[:, 1], sides[:, 2]]).int(), members


@parametrize_devices
@pytest.mark.parametrize("sort_by_depth", [False, True])
@pytest.mark.parametrize(
    ("count", "grid_shape", "exceeded_limit"),
    [(400, (1, 2, 1), None), (20, (5, 15, 14), None), (150, (2, 3, 4), "MAX_MEMBERS"), (9, (2, 3, 4), "MAX_TILES")],
)
def test_each_tile_lists_its_gaussians_in_order(device, sort_by_depth, count, grid_shape, exceeded_limit, monkeypatch):
    boxes, expected = make_random_boxes(count, grid_shape, max_side=6)
    depths = None
    if sort_by_depth:
        depths = (torch.randint(1, 30, (count,)) / 7).to(device)
        expected = [sorted(tile, key=depths.tolist().__getitem__) for tile in expected]
    if exceeded_limit:
        monkeypatch.setattr(counting_sort, exceeded_limit, 1)
    strides = (grid_shape[1] * grid_shape[2], grid_shape[2])

    [(tile_starts, members)] = binning.TileBins(boxes.to(device), len(expected), strides, depths)

    assert [tile.tolist() for tile in members.split(tile_starts.diff().tolist())] == expected


@parametrize_devices
def test_block_of_huge_gaussians_falls_back_to_radix_sort(device):
    boxes = torch.tensor([[200], [0], [10], [20]], dtype=torch.int32, device=device).repeat(1, 100)
    assert counting_sort.bin_by_counting_sort(boxes, 200, (0, 20), None, 1 << 25) is None

    [(tile_starts, members)] = binning.TileBins(boxes, 200, (0, 20))

    assert tile_starts.tolist() == list(range(0, 20_001, 100))
    assert members.tolist() == list(range(100)) * 200
