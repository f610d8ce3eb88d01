"""Window selection, and batches from a mix of sources."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scene4d.datamodules.driving.augment import Augmentation
from scene4d.datamodules.driving.folder.source import RigFolder
from scene4d.datamodules.driving.source import Clip
from scene4d.datamodules.driving.window_datasets import TrainingBatchDataset, WindowConfig
from scene4d.datamodules.driving.windows import get_required_frame_count, make_covering_windows, sample_random_window
from scene4d.datamodules.generated.street import Streets
from scene4d.geometry.se3_torch import transform_points
from scene4d.io.driving import IMAGE_CLASSES, LabelSpec
from scene4d.utils.errors import UserError
from tests.support.rig_files import BOX_HEADER, CLIP_PATH, write_rig


def make_clip(frame_count, rate_hz=30, keyframe_interval=1):
    frames = np.arange(frame_count)
    return Clip("clip", (frames * 1e6 / rate_hz).astype(np.int64), frames % keyframe_interval == 0)


@given(st.integers(1, 60), st.integers(1, 4), st.integers(1, 12), st.integers(1, 5))
def test_validation_scores_each_keyframe_once(frame_count, keyframe_interval, length, overlap):
    clip = make_clip(frame_count, keyframe_interval=keyframe_interval)
    windows = make_covering_windows(0, clip, length, overlap, hold_out=True)
    scored_frames = [frame for window in windows for frame in itertools.compress(window.frames, window.scored)]
    assert scored_frames == list(range(0, frame_count, keyframe_interval))
    assert all(not set(window.held_out) & set(window.frames) for window in windows)
    assert length == 1 or all(later.frames[0] <= earlier.frames[-1] for earlier, later in itertools.pairwise(windows))


@given(st.integers(0, 40), st.sampled_from([2, 10, 30]), st.integers(1, 8), st.booleans(), st.integers(0, 999))
def test_training_window_stays_within_its_limits(spare_frame_count, rate_hz, length, hold_out, seed):
    frame_count = get_required_frame_count(length, hold_out) + spare_frame_count
    clip = make_clip(frame_count, rate_hz)
    window = sample_random_window(0, clip, length, 8 / 30, hold_out, np.random.default_rng(seed))
    all_frames = sorted(window.frames + window.held_out)
    assert len(window.frames) == length and len(set(all_frames)) == length + 2 * hold_out
    assert all_frames[0] == window.frames[0] >= 0 and all_frames[-1] < frame_count
    assert np.diff(all_frames[: len(all_frames) - hold_out]).max(initial=0) <= max(8 * rate_hz // 30, 1)
    if hold_out and length > 1:
        assert window.frames[0] < window.held_out[0] < window.frames[-1]
        assert 0 < (window.held_out[1] - window.frames[-1]) / rate_hz <= 0.55


def test_augmented_depth_still_puts_the_road_on_the_ground():
    sources = [(Streets(train_scenes=1), 1.0)]
    window_config = WindowConfig((56, 112), 2, hold_out=True)
    dataset = TrainingBatchDataset(sources, window_config, 6, Augmentation(0.5, 0.2))
    batch = dataset[0]
    unaugmented = TrainingBatchDataset(sources, window_config, 6, Augmentation(0, 0))[0]

    assert (batch.camera.intrinsics[..., 0] > 1.1 * unaugmented.camera.intrinsics[..., 0]).any()
    for views in (batch, batch.held_out):
        points = views.dense_camera.compute_rays()[:, None] * views.depth[..., None]
        heights = transform_points(views.world_from_camera[..., None, None, :, :], points)[..., 2]
        is_road = (views.semantics == IMAGE_CLASSES.index("road")) & (views.depth > 0)
        assert heights[is_road].abs().max() < 0.01
    assert torch.equal(batch.images, dataset[0].images)


def test_mix_follows_its_weights_and_joins_classes_by_name():
    lenses = ["pinhole", "ftheta", "pinhole"]
    sources = [Streets(train_scenes=1, lens=lens, seed=seed) for seed, lens in enumerate(lenses)]
    sources[1].spec = LabelSpec(box_classes=("vehicle", "truck", "pedestrian"))
    weighted_sources = list(zip(sources, (1, 2, 1), strict=True))
    dataset = TrainingBatchDataset(weighted_sources, WindowConfig((2, 2), 1, labels=["boxes"]))

    assert dataset.spec.box_classes == ("car", "truck", "person", "vehicle", "pedestrian")
    ftheta_batches = [batch for batch in map(dataset.__getitem__, range(200)) if batch.camera.lens == "ftheta"]
    assert 80 < len(ftheta_batches) < 120
    assert set(torch.cat([batch.boxes.label.flatten() for batch in ftheta_batches]).tolist()) <= {3, 1, 4}
    assert ftheta_batches[0].has_class.tolist() == [[False, True, False, True, True]]

    sources[1].spec = dataclasses.replace(Streets.spec, occupancy_classes=("ground",))
    with pytest.raises(UserError, match="occupancy"):
        TrainingBatchDataset(weighted_sources, WindowConfig((2, 2)))


def test_class_balance_draws_a_rare_class_as_often_as_a_common_one(tmp_path):
    frame_count = 8
    write_rig(tmp_path, cameras=1, frames=frame_count)
    rows = [f"{frame / 10},a,car,10,0,0.8,4,2,1.6,0" for frame in range(frame_count - 1)]
    rows.append(f"{(frame_count - 1) / 10},b,person,10,0,0.9,0.6,0.6,1.8,0")
    (tmp_path / CLIP_PATH / "boxes.csv").write_text("\n".join([BOX_HEADER, *rows]) + "\n")
    sources = [(RigFolder(tmp_path, "val"), 1.0)]

    def measure_rare_fraction(class_balance):
        dataset = TrainingBatchDataset(sources, WindowConfig((2, 2), 1, labels=()), 200, class_balance=class_balance)
        return float((dataset[0].frames == frame_count - 1).float().mean())

    assert measure_rare_fraction(0) == pytest.approx(1 / frame_count, abs=0.07)
    assert measure_rare_fraction(1) == pytest.approx(1 / 2, abs=0.1)
