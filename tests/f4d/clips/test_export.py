"""Each export, opened by the program that it is for and compared with the ground truth."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from scene4d.f4d.clips.export.exporter import Exporter
from scene4d.f4d.clips.export.kinds import EXPORT_KINDS
from scene4d.f4d.clips.export.ncore import make_camera_parameters, write_ncore
from scene4d.f4d.clips.export.undistortion import Undistorter
from scene4d.f4d.clips.export.video import RenderOptions
from scene4d.f4d.clips.fusion import PointCloud
from scene4d.f4d.clips.gaussian_scene import GaussianScene
from scene4d.geometry.boxes import Boxes
from scene4d.geometry.cameras import Camera
from scene4d.geometry.se3_torch import invert_pose, transform_points
from scene4d.io.occupancy import FREE
from scene4d.io.ply import read_ply
from scene4d.io.trajectory import read_trajectory

LENSES = [
    ("pinhole", [0] * 5),
    ("radtan", [0.04, -0.1, 0.001, -0.002, 0.02]),
    ("ftheta", [0.01, -0.03, 0.004, -0.002, 0]),
]


@pytest.fixture(scope="module")
def exports(street, clip, tmp_path_factory):
    directory = tmp_path_factory.mktemp("exports")
    render_options = RenderOptions(cameras=list(street.camera_names[:4]), times=[0.25, 0.5])
    exporter = Exporter(street, EXPORT_KINDS, render_options, point_budget=20_000)
    assert not exporter.is_complete(clip, directory)
    exporter.write(clip, 0, GaussianScene(clip), directory)
    assert exporter.is_complete(clip, directory)
    return directory


def assert_points_lie_on_surfaces(pixels, point_depths, depth_map):
    """`pixels` count from the corner of an image twice the size of `depth_map`."""
    columns, rows = np.floor(pixels / 2).astype(int).T
    height, width = depth_map.shape
    is_in_view = (point_depths > 0) & (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
    surface_depths = depth_map.numpy()[rows[is_in_view], columns[is_in_view]].clip(min=1e-3)
    ratios = point_depths[is_in_view] / surface_depths  # above 1 for an occluded point
    assert is_in_view.sum() > 200
    assert (abs(ratios - 1) < 0.05).mean() > 0.3
    assert (ratios < 0.8).mean() < 0.1


def test_trajectory_depth_and_occupancy_equal_ground_truth(exports, street, ground_truth):
    times, poses = read_trajectory(exports / "trajectory.txt")
    np.testing.assert_allclose(times, ground_truth.times[:, 0], atol=1e-6)
    np.testing.assert_allclose(poses, ground_truth.world_from_camera[:, 0], atol=1e-3)
    depth = np.array(Image.open(exports / "depth" / street.camera_names[2] / "000009.png")) / 256
    np.testing.assert_allclose(depth, ground_truth.depth[9, 2], rtol=1e-3, atol=0.003)
    assert np.array_equal(np.load(exports / "occupancy/000009.npz")["label"], ground_truth.occupancy[9])
    assert 2_000 < len(read_ply(exports / "gaussians.ply")) <= 20_000


def test_video_shows_rendered_images_in_real_time(exports, street):
    video = cv2.VideoCapture(str(exports / "render.mp4"))
    assert (video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)) == (2, 4)
    image = np.array(Image.open(exports / "renders" / street.camera_names[3] / "000000.png"))
    fourth_tile = video.read()[1][28:, :56, ::-1]
    assert np.abs(fourth_tile - image.astype(int)).mean() < 10


def test_fused_occupancy_agrees_with_timestamp_that_did_not_vote(exports, street, ground_truth):
    fused = np.load(exports / "occupancy.npz")
    interior = np.s_[10:-10, 10:-10]
    expected_labels = ground_truth.occupancy[7][interior].numpy()
    centres = transform_points(ground_truth.world_from_vehicle[7], street.spec.grid.compute_centres()[interior])
    voxel_indices = tuple(np.moveaxis((centres.numpy() - fused["origin"]) // fused["voxel_size"], -1, 0).astype(int))

    assert (fused["label"][voxel_indices] == expected_labels)[expected_labels > 0].mean() > 0.8
    assert (fused["state"][voxel_indices] == FREE)[expected_labels == 0].mean() > 0.95


def test_pycolmap_opens_model_whose_points_lie_on_surfaces(exports, street, ground_truth):
    import pycolmap

    model = pycolmap.Reconstruction(exports / "colmap/sparse/0")

    assert model.num_reg_images() == 14 * 6
    image = model.find_image_with_name(f"{street.camera_names[1]}_000009.jpg")
    assert Image.open(exports / "colmap/images" / image.name).size == (112, 56)
    points = image.cam_from_world() * np.array([point.xyz for point in model.points3D.values()])
    points = points[points[:, 2] > 1]
    assert_points_lie_on_surfaces(image.camera.img_from_cam(points), points[:, 2], ground_truth.depth[9, 1])
    assert len((exports / "points.ply").read_bytes().partition(b"end_header\n")[2]) == 15 * model.num_points3D()


@pytest.mark.parametrize(("lens", "distortion"), [*LENSES, ("radtan", [-0.25, 0.06, 0, 0, 0])])
def test_undistorted_image_shows_each_ray_where_the_centred_pinhole_projects_it(lens, distortion):
    camera = Camera(torch.tensor([260.0, 240, 199, 101]), torch.tensor(distortion).float(), 384, 216, lens)

    def shade(x, y):  # a smooth pattern on the plane z = 1
        return 127.5 + 120 * np.sin(9 * x) * np.cos(7 * y)

    rays = camera.compute_rays().numpy()
    if lens == "radtan":  # COLMAP is the independent model of this lens
        import pycolmap

        parameters = [*camera.intrinsics.tolist(), *distortion, 0, 0, 0]
        model = pycolmap.Camera(model="FULL_OPENCV", width=384, height=216, params=parameters)
        pixels = np.dstack(np.meshgrid(np.arange(384.0), np.arange(216.0))).reshape(-1, 2)
        rays = model.cam_from_img(pixels).reshape(216, 384, 2)
    recorded = np.dstack([shade(rays[..., 0], rays[..., 1]).round().astype(np.uint8)] * 3)

    undistorter = Undistorter(camera)

    fx, fy, cx, cy = undistorter.pinhole.intrinsics.tolist()
    assert (undistorter.pinhole.lens, cx, cy) == ("pinhole", 191.5, 107.5)
    assert 0.7 < fx / 260 < 1.15  # the view is cropped no more than necessary
    expected = shade((np.arange(384) - cx) / fx, (np.arange(216)[:, None] - cy) / fy)
    np.testing.assert_allclose(undistorter.undistort(recorded)[..., 0], expected, atol=3)


def test_centred_pinhole_is_not_resampled():
    image = np.zeros((48, 64, 3), np.uint8)
    assert Undistorter(Camera.pinhole(50, 50, 31.5, 23.5, 64, 48)).undistort(image) is image


def test_ncore_opens_the_archive(exports, street, clip, ground_truth):
    from ncore.data.v4 import SequenceComponentGroupsReader, SequenceLoaderV4

    loader = SequenceLoaderV4(SequenceComponentGroupsReader(list((exports / "ncore").iterdir())))

    camera_name = street.camera_names[4]
    world_from_camera = ground_truth.world_from_camera[9, 4]
    sensor = loader.get_camera_sensor(camera_name)
    assert sensor.frames_count == 14
    assert sensor.get_frame_image_array(9).shape == (56, 112, 3)
    np.testing.assert_allclose(sensor.get_frames_T_sensor_target("world", 9), world_from_camera, atol=0.01)

    labels = loader.query_camera_labels(camera_name)[0]
    depth = labels.get_label(int(labels.label_timestamps_us[9])).get_data()
    np.testing.assert_allclose(depth[::2, ::2], ground_truth.depth[9, 4], rtol=1e-3)
    centres = [cuboid.bbox3.centroid for cuboid in loader.get_cuboid_track_observations()]
    np.testing.assert_allclose(centres, Boxes.cat(clip.tracks).centre, atol=1e-4)

    world_points = torch.tensor(loader.get_point_clouds_source("fused").get_pc(0).xyz)
    points = transform_points(invert_pose(world_from_camera), world_points)
    points = points[points[:, 2] > 1]
    pixels = ground_truth.camera[4].project(points)[0].numpy() + 0.5
    assert_points_lie_on_surfaces(pixels, points[:, 2].numpy(), ground_truth.depth[9, 4])


@pytest.mark.parametrize(("lens", "distortion"), LENSES)
def test_ncore_projects_as_our_lenses_do(lens, distortion):
    from ncore.sensors import CameraModel

    camera = Camera(torch.tensor([1300.0, 1200, 950, 530]), torch.tensor(distortion).float(), 1920, 1080, lens)
    pixels = torch.cartesian_prod(torch.linspace(5, 1910, 7), torch.linspace(5, 1070, 5))

    model = CameraModel.from_parameters(make_camera_parameters(camera), device="cpu")

    actual = model.camera_rays_to_image_points(camera.unproject(pixels)).image_points
    np.testing.assert_allclose(actual, pixels + 0.5, atol=0.02)


def test_ncore_gets_each_cameras_rolling_shutter(street, clip, tmp_path):
    from ncore.data.v4 import SequenceComponentGroupsReader, SequenceLoaderV4

    readout = torch.zeros(6, 2)
    readout[:2] = torch.tensor([[0, 0.03], [-0.04, 0]])
    samples = (street.load(0, [frame], (8, 16), ()) for frame in range(2))

    write_ncore(clip, tmp_path, samples, PointCloud(torch.zeros(1, 3), torch.zeros(1, 3, dtype=torch.uint8)), readout)

    loader = SequenceLoaderV4(SequenceComponentGroupsReader(list(tmp_path.iterdir())))
    sensors = [loader.get_camera_sensor(name) for name in street.camera_names[:3]]
    shutter_names = [sensor.model_parameters.shutter_type.name for sensor in sensors]
    assert shutter_names == ["ROLLING_TOP_TO_BOTTOM", "ROLLING_RIGHT_TO_LEFT", "GLOBAL"]
    intervals_s = np.array([sensor.frames_timestamps_us[1] for sensor in sensors]) / 1e6
    np.testing.assert_allclose(np.diff(intervals_s)[:, 0], [0.03, 0.04, 0], atol=2e-6)
    np.testing.assert_allclose(np.diff(intervals_s.mean(1)), clip.timeline.times[1, :3].diff(), atol=2e-6)
