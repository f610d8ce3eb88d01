import numpy as np
import pytest
from PIL import Image

from scene4d.datamodules.driving.folder.source import RigFolder
from scene4d.io.driving import EGO_CLASS, IGNORE_LABEL, IMAGE_CLASSES, SKY_CLASS
from scene4d.labelling.pipeline import Labeller, LabellingConfig
from scene4d.labelling.semantic_masks import DirectoryMasks, SegmenterMasks, find_ego_pixels, refine_sky
from scene4d.utils.errors import UserError
from tests.support.rig_files import write_rig

ROAD_CLASS = IMAGE_CLASSES.index("road")
BUILDING_CLASS = IMAGE_CLASSES.index("building")
CAR_CLASS = IMAGE_CLASSES.index("car")


class FakeSegmenter:
    def label(self, image, names):
        row_labels = np.repeat([names.index(name) for name in ("clouds", "asphalt", "bonnet")], [8, 72, 16])
        return np.tile(row_labels[:, None], image.shape[1])


def test_sky_grows_to_the_skyline_and_reflections_are_unlabelled():
    image = np.random.default_rng(0).integers(40, 70, (60, 100, 3), np.uint8)
    image[:20] += np.uint8([100, 120, 180])
    mask = np.full((60, 100), BUILDING_CLASS, np.uint8)
    mask[:14] = SKY_CLASS
    mask[40:50, 30:50] = SKY_CLASS  # a reflection
    refined = refine_sky(image, mask)
    assert (refined[:20] == SKY_CLASS).all()
    assert not (refined[20:] == SKY_CLASS).any()
    assert (refined[40:50, 30:50] == IGNORE_LABEL).all()


def test_ego_vehicle_is_persistent_and_at_the_lower_edge():
    masks = np.zeros((5, 1, 10, 10), np.uint8)
    masks[:, 0, 8:] = CAR_CLASS  # the bonnet
    masks[:, 0, 3:5, 4:6] = CAR_CLASS  # a car ahead
    masks[0, 0, 5:, :3] = CAR_CLASS  # a passing car
    assert find_ego_pixels(masks)[0].sum(1).tolist() == [0] * 8 + [10, 10]


def test_segmented_sky_and_ego_vehicle_have_no_depth(tmp_path):
    source = RigFolder(write_rig(tmp_path / "rig", cameras=1, frames=9), "val")
    masks = SegmenterMasks(FakeSegmenter, {"road": ["asphalt"], "sky": ["sky", "clouds"], "ego": ["bonnet"]})
    labeller = Labeller(source, tmp_path / "labels", LabellingConfig((48, 64), None), masks)
    labeller.label_clip(0)
    (semantics,) = labeller.directory.read_semantics(*labeller.get_label_key(0, 4))
    (depth,) = labeller.directory.read_depth(*labeller.get_label_key(0, 4))
    assert (semantics[:4] == SKY_CLASS).all()
    assert (semantics[30:40] == ROAD_CLASS).all()
    assert (semantics[40:] == EGO_CLASS).all()
    assert depth[30:40].any()
    assert not depth[:4].any()
    assert not depth[40:].any()
    assert "model-labelled" in labeller.directory.origin["semantics"]
    with pytest.raises(UserError, match="traffic_light"):
        SegmenterMasks(FakeSegmenter, {"trafficlight": ["traffic light"]})


def test_masks_in_a_directory_are_found_by_exposure_time(tmp_path):
    sample = RigFolder(write_rig(tmp_path, cameras=2), "val").load(0, [1], (8, 8))
    for camera_name, exposure_us, image_class in (("cam0", 100_000, SKY_CLASS), ("cam1", 110_000, CAR_CLASS)):
        (tmp_path / "masks/clip" / camera_name).mkdir(parents=True)
        Image.new("L", (64, 48), image_class).save(tmp_path / f"masks/clip/{camera_name}/{exposure_us}.png")
    masks = DirectoryMasks(tmp_path / "masks")(sample, "clip", ["cam0", "cam1"])
    assert masks[:, 0, 0].tolist() == [SKY_CLASS, CAR_CLASS]
