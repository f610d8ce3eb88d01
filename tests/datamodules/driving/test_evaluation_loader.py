"""Validation windows that workers load in parts."""

import pytest
import torch

from scene4d.datamodules.driving import loaders
from scene4d.datamodules.driving.window_datasets import ValidationWindowDataset, WindowConfig
from scene4d.datamodules.generated.street import Streets
from scene4d.utils.errors import UserError

CONFIG = WindowConfig((14, 28), length=5, labels=("depth", "boxes"), hold_out=True)
TIMESTAMP_BYTES = 6 * 14 * 28 * 4  # of the images and the depth


class StreetsWithUnreadableFrame(Streets):
    def load(self, clip, frames, *arguments):
        if clip == 0 and 0 in frames[:-1]:
            raise UserError("A frame is damaged.")
        return super().load(clip, frames, *arguments)


def flatten_fields(sample):
    tensors = []
    sample.replace(boxes=None, held_out=sample.held_out.replace(boxes=None)).map(tensors.append)
    return tensors


@pytest.fixture(autouse=True)
def use_parts_of_two_timestamps(monkeypatch):
    monkeypatch.setattr(loaders, "_MAX_PART_BYTES", 5 * TIMESTAMP_BYTES // 2)


def test_joined_parts_equal_the_whole_window_and_an_unreadable_part_spoils_only_its_own():
    dataset = ValidationWindowDataset(StreetsWithUnreadableFrame("val", val_scenes=2, frames=16), CONFIG)
    loader = loaders.make_evaluation_loader(dataset, None, num_workers=1)

    batches = list(loader)

    assert [len(part.frames) for part in loader.dataset.parts_by_window[0]] == [2, 2, 1]
    assert len(batches) == len(loader) == len(dataset) == 4
    assert batches[0] == loaders.UnreadableBatch("A frame is damaged.")
    for index in (1, 2, 3):
        actual = batches[index]
        expected = dataset[index]
        torch.testing.assert_close(flatten_fields(actual), flatten_fields(expected), atol=1e-5, rtol=0)
        torch.testing.assert_close(actual.boxes.centre[actual.boxes.valid], expected.boxes.centre[expected.boxes.valid])


@pytest.mark.parametrize(("limit_workers", "expected_count"), [(True, 1), (False, 2)])
def test_only_the_default_worker_count_is_lowered_to_fit_memory(monkeypatch, limit_workers, expected_count):
    monkeypatch.setattr(loaders, "_MAX_PREFETCH_BYTES", 10 * TIMESTAMP_BYTES)
    dataset = ValidationWindowDataset(Streets("val", val_scenes=1, frames=16), CONFIG)
    assert loaders.make_evaluation_loader(dataset, None, 2, limit_workers).num_workers == expected_count
