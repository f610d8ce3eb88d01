import dataclasses

import numpy as np
import pytest
import torch
from scipy import ndimage

from scene4d.datamodules.driving.folder.source import RigFolder
from scene4d.datamodules.driving.labelled import LabelledSource
from scene4d.datamodules.driving.nuscenes.source import NuScenes
from scene4d.datamodules.generated.street import Streets
from scene4d.io.driving import FREE_LABEL, IGNORE_LABEL, IMAGE_CLASSES
from scene4d.labelling import pipeline
from scene4d.labelling.elevation import estimate_elevation
from scene4d.labelling.instance_masks import trim_actor_depth
from scene4d.labelling.occupancy import label_occupancy
from scene4d.labelling.pipeline import Labeller, LabellingConfig
from scene4d.labelling.quality import measure_label_quality
from tests.support import courtyard
from tests.support.rig_files import write_rig

LABEL_SIZE = (48, 80)
FRAME = 9


class SparseStreet(Streets):
    """A third of the scans, and no classes on their points, so that the images must vote."""

    point_classes = ()

    def scan_times(self, clip):
        return super().scan_times(clip)[::3]

    def scan(self, clip, index):
        return super().scan(clip, 3 * index).replace(classes=None)


@pytest.fixture(scope="module")
def labeller(tmp_path_factory):
    source = SparseStreet("val", val_scenes=1, frames=19, lens="ftheta")
    source.clips = [dataclasses.replace(source.clips[0], is_keyframe=np.isin(np.arange(19), [3, FRAME, 15]))]
    labeller = Labeller(source, tmp_path_factory.mktemp("labels"), LabellingConfig(LABEL_SIZE, source.spec.grid))
    labeller.label_clip(0)
    return labeller


@pytest.fixture(scope="module")
def ground_truth(labeller):
    return labeller.source.load(0, [FRAME], (2 * LABEL_SIZE[0], 2 * LABEL_SIZE[1]))


@pytest.fixture(scope="module")
def key(labeller):
    return labeller.get_label_key(0, FRAME)


def count_spurious_voxels(labels, ground_truth):
    """Count the occupied voxels that are more than one voxel from a truly occupied one."""
    is_near_occupied = ndimage.binary_dilation(ground_truth.occupancy[0].numpy() != FREE_LABEL, np.ones((3, 3, 3)))
    return ((labels != FREE_LABEL) & (labels != IGNORE_LABEL) & ~is_near_occupied).sum()


def test_depth_matches_ground_truth(labeller, ground_truth, key):
    actual = labeller.directory.read_depth(*key)
    expected = ground_truth.depth[0].numpy()
    has_both = (actual > 0) & (expected > 0)
    assert has_both.sum() > 0.6 * (expected > 0).sum()
    assert np.median(np.abs(actual - expected)[has_both] / expected[has_both]) < 0.03
    min_depth = ndimage.minimum_filter(expected, (1, 3, 3))
    max_depth = ndimage.maximum_filter(expected, (1, 3, 3))
    assert ((actual < 0.95 * min_depth) | (actual > 1.05 * max_depth))[has_both].mean() < 0.01


def test_moving_objects_leave_no_spurious_voxels(labeller, ground_truth, key, monkeypatch):
    assert count_spurious_voxels(labeller.directory.read_occupancy(*key), ground_truth) == 0

    def count_spurious_voxels_without_boxes():
        scans = [scan.replace(boxes=None) for scan in labeller.read_scans(0, labeller.select_frames(0))]
        scene = labeller.build_scene(scans, estimate_elevation(scans))
        views = labeller.make_frame_views(0, FRAME, scene)
        actors = scene.build_actor_snapshot(views.label_time)
        labels, _ = label_occupancy(scene, actors, views.scene_from_vehicle, labeller.config.grid)
        return count_spurious_voxels(labels, ground_truth)

    filtered_count = count_spurious_voxels_without_boxes()
    monkeypatch.setattr(
        "scene4d.labelling.scene.find_free_space_violations", lambda points, *_: np.zeros(len(points), bool)
    )
    assert count_spurious_voxels_without_boxes() > max(2 * filtered_count, 100)


def test_occupancy_classes_and_free_space_match_ground_truth(labeller, ground_truth, key):
    actual = labeller.directory.read_occupancy(*key)
    expected = ground_truth.occupancy[0].numpy()
    assert (expected[actual == FREE_LABEL] == FREE_LABEL).mean() > 0.98
    assert (actual[expected == FREE_LABEL] == FREE_LABEL).mean() > 0.4
    is_inside_building = ndimage.binary_erosion(expected != FREE_LABEL, iterations=2)
    assert (actual[is_inside_building] == IGNORE_LABEL).mean() > 0.99
    for name, expected_name in (("driveable_surface", "road"), ("manmade", "building"), ("car", "car")):
        true_labels = expected[(actual == labeller.classes.names.index(name) + 1) & (expected != FREE_LABEL)]
        assert np.bincount(true_labels).argmax() == labeller.source.spec.occupancy_classes.index(expected_name) + 1


def test_voxel_velocity_matches_the_boxes(labeller, ground_truth, key):
    stored = np.load(next(labeller.directory.path.rglob(f"{key[1]}.occupancy.npz")))
    centres = labeller.config.grid.compute_centres()[stored["state"] == 2]
    velocity = torch.from_numpy(stored["velocity"]).float()
    boxes = ground_truth.boxes[0]
    is_in_moving_box = boxes.contains(centres) & (centres[:, 2:] > 0.5) & (boxes.velocity.norm(dim=1) > 2)
    voxel_indices, box_indices = is_in_moving_box.nonzero().T
    assert len(voxel_indices) > 20
    assert (velocity[voxel_indices, :2] - boxes.velocity[box_indices]).norm(dim=1).median() < 0.3
    assert not velocity[~boxes.contains(centres, 0.6).any(1)].any()


def test_instance_masks_trim_only_moving_objects(labeller, ground_truth):
    scans = labeller.read_scans(0, labeller.select_frames(0))[2:5]
    scene = labeller.build_scene(scans, estimate_elevation(scans))
    views = labeller.make_frame_views(0, FRAME, scene)
    untrimmed_depth = labeller.render_frame_depth(scene, views)
    actors = scene.build_actor_snapshot(views.label_time)
    images = ground_truth.images[0].permute(0, 2, 3, 1).numpy()
    prompts = []

    def find_trimmed_pixels(mask_value):
        def segment_instances(image, box_prompts):
            prompts.extend(box_prompts)
            return np.full((len(box_prompts), *image.shape[:2]), mask_value)

        depth = untrimmed_depth.copy()
        for camera_depth, image, view in zip(depth, images, views.cameras, strict=True):
            trim_actor_depth(camera_depth, image, view, actors, segment_instances)
        return depth != untrimmed_depth

    assert not find_trimmed_pixels(True).any()
    assert prompts
    trimmed_classes = ground_truth.semantics[0][find_trimmed_pixels(False)]
    assert (trimmed_classes >= IMAGE_CLASSES.index("person")).float().mean() > 0.8


def test_depth_follows_the_rolling_shutter(tmp_path):
    source = RigFolder(write_rig(tmp_path / "rig", cameras=1, readout=(0.08, 0)), "val")
    Labeller(source, tmp_path / "labels", LabellingConfig((192, 256), None)).label_clip(0)
    sample = LabelledSource(source, tmp_path / "labels").load(0, [2], (384, 512))
    rolling_shutter_error = np.median(courtyard.compute_depth_errors(sample, 0, readout=(0.08, 0)))
    global_shutter_error = np.median(courtyard.compute_depth_errors(sample, 0))
    assert rolling_shutter_error < min(0.002, global_shutter_error / 3)


def test_long_clip_is_labelled_in_segments(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "_SEGMENT_DURATION_US", 200_000)
    monkeypatch.setattr(pipeline, "_SEGMENT_MARGIN_US", 100_000)
    source = RigFolder(write_rig(tmp_path / "rig", cameras=1, frames=6), "val")
    labeller = Labeller(source, tmp_path / "labels", LabellingConfig((96, 128), None))
    assert [len(labeller.read_scans(0, segment)) for segment in labeller.split_into_segments(0)] == [1, 2, 2]
    labeller.label_clip(0)
    sample = LabelledSource(source, tmp_path / "labels").load(0, [3, 4], (192, 256))
    assert torch.equal(sample.depth[0], source.depth(0, 3, (96, 128)))  # not a keyframe, so it keeps its one scan
    assert np.median(courtyard.compute_depth_errors(sample, 1)) < 0.01


def test_elevation_is_estimated_only_for_poses_without_any(tmp_path):
    source = RigFolder(write_rig(tmp_path, cameras=1), "val")
    scans = [source.scan(0, index) for index in range(4)]
    for index, scan in enumerate(scans):
        scan.points[:, 2] += 0.1 * index  # the vehicle descends, but its poses do not
    np.testing.assert_allclose(estimate_elevation(scans).offsets, [0, -0.1, -0.2, -0.3], atol=0.005)
    scans[1].global_from_vehicle[2, 3] = 0.01
    assert estimate_elevation(scans).offsets == [0]


def test_real_labels_are_dense_and_predict_a_held_out_scan(real_data, tmp_path):
    source = NuScenes(real_data / "driving/nuscenes", "mini_val")
    labeller = Labeller(source, tmp_path, LabellingConfig((144, 256), None))
    labeller.label_clip(0)
    metrics = measure_label_quality(labeller, 0, 1)
    assert metrics["labels/density"] >= 5
    assert metrics["left_out/median_error"] <= 0.03
    assert metrics["left_out/covered"] > 0.4

    def compute_road_height_difference(levelled):
        """Compare the road ahead of frame 2 with the same road behind frame 7."""
        labelled_source = LabelledSource(source, tmp_path, levelled)
        assert labelled_source.protocol.get("levelled", False) == levelled
        sample = labelled_source.load(0, [2, 7], (288, 512), ["depth"])
        heights = []
        for frame, camera in ((0, 0), (1, 3)):
            depth = sample.depth[frame, camera]
            world_from_camera = sample.world_from_camera[frame, camera]
            points = (depth[..., None] * sample.dense_camera[camera].compute_rays())[depth > 0]
            points = points @ world_from_camera[:3, :3].T + world_from_camera[:3, 3]
            heights.append(points[(points[:, :2] - torch.tensor([11, 0])).norm(dim=1) < 1.5, 2].median())
        return abs(heights[0] - heights[1])

    assert compute_road_height_difference(levelled=True) < 0.1
    assert compute_road_height_difference(levelled=False) > 0.5
