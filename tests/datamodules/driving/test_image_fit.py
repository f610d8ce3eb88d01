import numpy as np
import pytest
import torch

from scene4d.datamodules.driving.argoverse.source import Argoverse2
from scene4d.datamodules.driving.augment import Augmentation
from scene4d.datamodules.driving.image_fit import fit_images
from scene4d.datamodules.generated.street import Streets
from tests.support import courtyard
from tests.support.dataset_files import ARGOVERSE_START_US, write_argoverse


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """An upright camera of 48x64 pixels, and one of 64x48."""
    root = write_argoverse(tmp_path_factory.mktemp("argoverse"))
    return Argoverse2(root, "val", cameras=["ring_front_center", "ring_front_right"])


@pytest.mark.parametrize(("image_fit", "scales"), [("crop", [14, 10.5]), ("pad", [5.25, 7])])
def test_each_camera_keeps_square_pixels_and_true_depth(source, image_fit, scales):
    sample = fit_images(source, image_fit, (336, 672)).load(0, [0], (336, 672))

    expected = [[50 * scale, 50 * scale, 335.5, 167.5] for scale in scales]
    np.testing.assert_allclose(sample.camera.intrinsics, expected, rtol=0.005)
    assert np.median(courtyard.compute_depth_errors(sample, 0, ARGOVERSE_START_US)) < 0.004
    is_recorded = (sample.images[0, :, 2, ::2, ::2] < 50).numpy()  # the fixture has no blue, and padding is grey
    np.testing.assert_allclose(is_recorded.mean((1, 2)), [1, 1] if image_fit == "crop" else [3 / 8, 2 / 3], atol=1e-6)
    if image_fit == "pad":
        assert (sample.find_scene_pixels()[0].numpy() == is_recorded).all() and not sample.depth[
            sample.is_padding
        ].any()


def test_another_load_size_shows_the_same_field_of_view(source):
    fitted_source = fit_images(source, "crop", (56, 112))
    assert fitted_source.get_image_sizes(0) == [(24, 48), (32, 64)]
    small, large = (fitted_source.load(0, [0], size, ()).camera for size in ((56, 112), (400, 400)))
    torch.testing.assert_close(large.resize(112, 56).intrinsics, small.intrinsics, atol=0.4, rtol=0)


def test_cropped_image_is_the_centre_of_the_whole_one_without_the_boxes_outside():
    source = Streets("val", val_scenes=1, frames=1, cameras=["front"])
    whole = source.load(0, [0], (48, 80))
    cropped = fit_images(source, "crop", (48, 16)).load(0, [0], (48, 16))
    assert cropped.images.equal(whole.images[..., 32:48]) and cropped.semantics.equal(whole.semantics[..., 16:24])
    assert cropped.boxes.valid.sum() < whole.boxes.valid.sum()


def test_padding_follows_the_augmentation(source):
    rng = np.random.default_rng(0)
    augmentation = Augmentation(zoom=0, colour=0, flip=1)
    sample = augmentation(fit_images(source, "pad", (56, 112)).load(0, [0], (70, 140), ()), (56, 112), rng)
    sample = augmentation.transform_window(sample, None, rng)
    assert sample.is_padding.equal(sample.images[:, :, 2, ::2, ::2] > 50)
