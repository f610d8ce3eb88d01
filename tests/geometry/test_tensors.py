from dataclasses import dataclass

import pytest
import torch

from scene4d.geometry.boxes import Boxes
from scene4d.geometry.cameras import Camera
from scene4d.geometry.grids import VoxelGrid
from scene4d.geometry.tensors import TensorFields, make_constant_vector


@dataclass
class Sample(TensorFields):
    values: torch.Tensor
    extras: dict[str, torch.Tensor]
    name: str


def test_stack_joins_tensors_in_dicts_and_indexing_undoes_it():
    samples = [Sample(torch.full((2,), index), {"speed": torch.tensor(10 * index)}, "sample") for index in range(3)]

    stacked = Sample.stack(samples)

    assert stacked.extras["speed"].tolist() == [0, 10, 20]
    assert stacked[2].values.tolist() == [2, 2]
    assert stacked[2].extras == {"speed": 20}
    assert stacked[2].name == "sample"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_constant_vector_equals_new_tensor(device):
    like = torch.zeros(1, device=device)
    assert torch.equal(make_constant_vector(like, (-25.6, 0, 7)), like.new_tensor((-25.6, 0, 7)))


@pytest.mark.gpu
def test_geometry_of_a_training_step_can_be_captured_in_a_cuda_graph():
    boxes = Boxes.empty().pad(2).to("cuda")
    camera = Camera(torch.tensor([9.0, 9, 4, 4]), torch.full((5,), 0.01), 8, 8, "radtan").to("cuda")

    def compute_outputs():
        corners = boxes.compute_corners()
        return [*camera.project(corners[0]), *VoxelGrid((0, 0, 0), 0.5, (3, 3, 3)).locate_points(corners)]

    expected = compute_outputs()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = compute_outputs()
    graph.replay()

    torch.testing.assert_close(actual, expected)
