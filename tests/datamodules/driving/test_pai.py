import pickle
import shutil

import huggingface_hub.constants
import numpy as np
import pytest
import torch
from ncore.data import FThetaCameraModelParameters
from ncore.sensors import FThetaCameraModel
from physical_ai_av import PhysicalAIAVDatasetInterface

from scene4d.datamodules.driving.camera_order import reorder_cameras
from scene4d.datamodules.driving.pai.lenses import convert_offline_lens
from scene4d.datamodules.driving.pai.source import PhysicalAI
from scene4d.datamodules.driving.validation import validate_sources
from scene4d.io.driving import FREE_LABEL, IGNORE_LABEL
from scene4d.utils.errors import UserError
from tests.support import courtyard, pai_files
from tests.support.pai_files import CAMERAS, CLIP, HEIGHT, SHUTTER_DELAY_US, WIDTH, get_frame_timestamps, write_pai

REVISION = "0" * 40
RAW_ERROR = 0.5


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A snapshot inside a Hugging Face cache, where the official interface finds it offline."""
    repository = tmp_path_factory.mktemp("hub") / "datasets--nvidia--PhysicalAI-Autonomous-Vehicles"
    return write_pai(repository / f"snapshots/{REVISION}", RAW_ERROR)


@pytest.fixture
def root_copy(root, tmp_path):
    return shutil.copytree(root, tmp_path / "pai")


def test_raw_variants_match_the_official_interface(root, root_copy, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    interface = PhysicalAIAVDatasetInterface(REVISION, cache_dir=root.parents[2], token=False)
    shutil.rmtree(root_copy / "labels/egomotion.offline")
    source = PhysicalAI(root_copy, "test", cameras=CAMERAS)
    assert source.protocol["calibration"] == "raw in 1 of 1 clips"

    sample = source.load(0, [5], (HEIGHT, WIDTH), ())

    video = interface.get_clip_feature(CLIP, CAMERAS[1])
    images, _ = video.decode_images_from_timestamps(get_frame_timestamps(1)[[5]])
    np.testing.assert_array_equal(sample.images[0, 1].permute(1, 2, 0), images[0])
    pose = interface.get_clip_feature(CLIP, "egomotion")(int(sample.start_us)).pose.as_matrix()
    np.testing.assert_allclose(sample.global_from_world, pose, atol=1e-3, rtol=0)
    extrinsics = interface.get_clip_feature(CLIP, "sensor_extrinsics").sensor_poses[CAMERAS[1]].as_matrix()
    np.testing.assert_allclose(sample.vehicle_from_camera[1], extrinsics, atol=1e-6)
    rays = torch.randn(50, 3, generator=torch.Generator().manual_seed(0)) + torch.tensor([0, 0, 4.0])
    lens = interface.get_clip_feature(CLIP, "camera_intrinsics").camera_models[CAMERAS[0]]
    np.testing.assert_allclose(sample.camera[0].project(rays)[0], lens.ray2pixel(rays.double().numpy()), atol=1e-3)


def test_window_uses_the_offline_variants_and_matches_ground_truth(root):
    source = pickle.loads(pickle.dumps(PhysicalAI(root, "test", cameras=CAMERAS)))
    assert source.protocol["subset"].startswith("1 of 3 clips")
    assert source.protocol["calibration"] == "offline"
    assert source.clips[0].times_us.tolist() == (get_frame_timestamps(0) - SHUTTER_DELAY_US // 2).tolist()
    validate_sources([source], ["geo", "det"])
    np.testing.assert_allclose(source.rig(0).cameras[0].intrinsics, [50, 50, *pai_files.PRINCIPAL_POINT], atol=1e-2)
    np.testing.assert_allclose(
        source.rig(0).vehicle_from_camera[1], pai_files.VEHICLE_FROM_SENSORS[CAMERAS[1]], atol=1e-9
    )

    sample = source.load(0, [6, 3], (640, 960))

    np.testing.assert_allclose(courtyard.compute_mean_red(sample), [[160, 168], [100, 108]], atol=3)
    courtyard.assert_poses_match(sample)
    courtyard.assert_pedestrian_matches(sample, 1)
    assert courtyard.compute_scan_error(source.scan(0, 1)) < 0.02  # without deskewing it would be 1.5 m
    rolling_shutter_error = np.median(courtyard.compute_depth_errors(sample, 0, readout=(0, SHUTTER_DELAY_US / 1e6)))
    global_shutter_error = np.median(courtyard.compute_depth_errors(sample, 0))
    assert rolling_shutter_error < min(0.003, global_shutter_error)


def test_offline_variants_suffice(root_copy):
    for directory in ("labels/egomotion", "calibration/camera_intrinsics", "calibration/sensor_extrinsics"):
        shutil.rmtree(root_copy / directory)
    courtyard.assert_poses_match(PhysicalAI(root_copy, "test", cameras=CAMERAS).load(0, [3], (8, 8)))


_WINDSHIELD = {
    "external_distortion_type": "bivariate-windshield",
    "reference_poly": "FORWARD",
    "horizontal_poly": [0.0005, 1.001, 0],
    "vertical_poly": [0.002, 0, 0.999],
    "horizontal_poly_inverse": [-0.0005 / 1.001, 1 / 1.001, 0],
    "vertical_poly_inverse": [-0.002 / 0.999, 0, 1 / 0.999],
}


@pytest.mark.parametrize(
    ("coefficients", "max_angle", "overrides", "tolerance"),
    [
        ([0, 930, 5, -30, 8], 1.3, {}, 0.01),
        ([0, 930, 5, -30, 8], 1.3, {"reference_poly": "PIXELDIST_TO_ANGLE", "linear_cde": [1.002, 0, 0]}, 0.05),
        ([0, 3700, 10, 600], 0.35, {"reference_poly": "PIXELDIST_TO_ANGLE"}, 0.05),
        ([0, 930, 5, -30, 8], 1.3, {"external_distortion_parameters": _WINDSHIELD}, 2.0),
    ],
)
def test_offline_lens_projects_like_ncore(coefficients, max_angle, overrides, tolerance):
    radius_from_angle = np.polynomial.Polynomial(coefficients)
    parameters = pai_files.make_offline_lens(radius_from_angle, (1920, 1080), max_angle, **overrides)
    model = FThetaCameraModel(FThetaCameraModelParameters.from_dict(parameters), "cpu")
    rays = torch.randn(20_000, 3, generator=torch.Generator().manual_seed(0))
    rays = rays[rays[:, 2] > 0.1]
    expected = model.camera_rays_to_image_points(rays)

    pixels, is_visible = convert_offline_lens("ftheta", parameters, "camera").project(rays)

    assert expected.valid_flag.sum() > 100
    assert (pixels + 0.5 - expected.image_points)[expected.valid_flag].norm(dim=1).max() < tolerance
    assert (is_visible != expected.valid_flag).sum() <= 0.002 * len(rays)


def test_revision_with_reference_timestamp_is_deskewed(tmp_path):
    source = PhysicalAI(write_pai(tmp_path, has_reference_timestamp=True), "test", cameras=CAMERAS)
    assert source.scan_times(0).tolist() == [0, 100_000, 200_000]
    scan = source.scan(0, 1)
    assert courtyard.compute_scan_error(scan) < 0.02
    expected_centre = courtyard.get_pedestrian_pose(0.13)[:3, 3]
    np.testing.assert_allclose(scan.boxes.transform(scan.global_from_vehicle).centre, [expected_centre], atol=5e-3)


def test_camera_selection_sets_the_reference_and_the_visible_boxes(root):
    source = reorder_cameras(PhysicalAI(root, "test", cameras=CAMERAS), CAMERAS[::-1])
    assert source.clips[0].times_us[0] == get_frame_timestamps(1)[0] - SHUTTER_DELAY_US // 2
    assert len(source.boxes(0, 3).label) == 1
    assert len(PhysicalAI(root, "test", cameras=CAMERAS[1:]).boxes(0, 3).label) == 0


def test_foundation4d_labels_become_z_depth_and_vehicle_frame_voxels(root, tmp_path):
    source = PhysicalAI(root, "f4d", pai_files.write_f4d(tmp_path), CAMERAS)
    assert source.clips[0].is_keyframe.nonzero()[0].tolist() == [3, 6]
    sample = source.load(0, [3, 5], (HEIGHT, WIDTH))
    ray_distance = (sample.depth[0, ..., None] * sample.dense_camera.compute_rays()).norm(dim=-1)
    assert (ray_distance[:, :4] == 0).all()
    assert torch.allclose(ray_distance[:, 4:], torch.tensor(20.0))
    assert not sample.depth[1].any()  # not the depth of an earlier frame

    voxel_centres = source.spec.grid.compute_centres()
    np.testing.assert_allclose(voxel_centres[sample.occupancy[0] != FREE_LABEL], [[10.1, 0.1, 1.1]], atol=1e-4)
    assert source.spec.occupancy_classes[sample.occupancy[0].max() - 1] == "car"
    # Frame 5 takes frame 6's voxel, which is half a metre further ahead of it.
    np.testing.assert_allclose(voxel_centres[sample.occupancy[1] != FREE_LABEL][:, 0].mean(), 10.6, atol=0.15)
    assert (source.occupancy(0, 0) == IGNORE_LABEL).all()


def test_invalid_options_and_partial_downloads_are_refused(root_copy, tmp_path):
    with pytest.raises(UserError, match="f4d_root"):
        PhysicalAI(root_copy, "f4d", cameras=CAMERAS)
    with pytest.raises(UserError, match="Did you mean test"):
        PhysicalAI(root_copy, "tset", cameras=CAMERAS)
    with pytest.raises(UserError, match="120fov"):
        PhysicalAI(root_copy, "test", cameras=["camera_front_wide"])
    for name in ("egomotion", "egomotion.offline"):
        shutil.rmtree(root_copy / "labels" / name)
    with pytest.raises(UserError, match=r"egomotion\.offline\.chunk_0003\.zip"):
        PhysicalAI(root_copy, "test", cameras=CAMERAS)
    with pytest.raises(UserError, match=r"features\.csv"):
        PhysicalAI(tmp_path, "test")
