import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from scene4d.datamodules.generated import raycast
from scene4d.datamodules.generated.street import GRID, Streets
from scene4d.f4d.actors import extrapolate_boxes
from scene4d.f4d.heads.gaussians import downsample_colours
from scene4d.geometry.cameras import Camera
from scene4d.geometry.se3_torch import invert_pose, transform_points
from scene4d.io.driving import FREE_LABEL, IMAGE_CLASSES
from scene4d.utils.errors import UserError

ACTOR_CLASSES = torch.tensor([IMAGE_CLASSES.index(name) for name in ("car", "truck", "person")])


def march_rays(scene, rays, step_size):
    """Return the first sampled distance along each ray that is inside a shape, or 0."""
    distances = np.arange(0, 11, step_size)
    points = rays[..., None, :] * distances[:, None]
    is_inside = False
    for shape in scene:
        offsets = points - shape[:3]
        local_xy = (offsets[..., 0] + 1j * offsets[..., 1]) * np.exp(-1j * shape[raycast.YAW])
        normalised = np.stack([local_xy.real, local_xy.imag, offsets[..., 2]], -1) / shape[3:6]
        is_inside |= np.linalg.norm(normalised, 2 if shape[raycast.KIND] == raycast.ELLIPSOID else np.inf, -1) <= 1
    return distances[is_inside.argmax(-1)]


@given(st.integers(0, 1000))
def test_ray_casting_agrees_with_ray_marching(seed):
    rng = np.random.default_rng(seed)
    shapes = []
    for index in range(6):
        centre = rng.uniform([-4, -3, 4], [4, 3, 9])
        shapes.append(raycast.make_shape(centre, rng.uniform(1, 3, 3), 0, [1] * 3, rng.uniform(0, 3), kind=index % 2))
    scene = np.float32(shapes)
    rays = Camera.pinhole(14, 14, 12, 6, 25, 13).compute_rays().numpy()

    actual = raycast.cast_rays(scene, np.eye(4), rays).distance

    expected = march_rays(scene, rays, step_size=0.02)
    assert (np.abs(expected - actual) < 0.021).mean() > 0.98  # marching can step over a corner
    is_hit = expected > 0
    assert (actual[is_hit] <= expected[is_hit] + 1e-4).all()
    assert (actual[is_hit] > 0).all()


@pytest.fixture(scope="module", params=["pinhole", "ftheta"])
def window(request):
    """A sample of two timestamps, and the world point of each of its dense pixels."""
    sample = Streets("val", lens=request.param).load(1, [4, 6], (112, 224))
    points = sample.dense_camera.compute_rays() * sample.depth[..., None]
    return sample, transform_points(sample.world_from_camera[:, :, None, None], points)


def test_static_pixels_are_photometrically_consistent_with_depth_and_poses(window):
    sample, _ = window
    colours = downsample_colours(sample.images)
    second_from_first = invert_pose(sample.world_from_camera[1]) @ sample.world_from_camera[0]
    is_static = ((sample.depth[0] > 0) & ~torch.isin(sample.semantics[0], ACTOR_CLASSES)).flatten(1)

    def compute_warp_error(depth_scale):
        points = (sample.dense_camera.compute_rays() * depth_scale * sample.depth[0, ..., None]).flatten(1, 2)
        pixels, is_visible = sample.dense_camera.project(transform_points(second_from_first[:, None], points))
        grid = ((pixels + 0.5) / torch.tensor([56.0, 28.0]) - 1)[:, None]
        warped = F.grid_sample(colours[1].movedim(-1, 1), grid, align_corners=False)[:, :, 0].mT
        return (warped - colours[0].flatten(1, 2)).abs()[is_static & is_visible].median()

    assert compute_warp_error(1) < 2 / 255
    assert compute_warp_error(1) < 0.8 * min(compute_warp_error(0.9), compute_warp_error(1.1))


def test_actor_pixels_are_inside_their_boxes_at_each_exposure_time(window):
    sample, points = window
    boxes = sample.boxes[1].transform(sample.world_from_vehicle[1])
    for camera, time in enumerate(sample.times[1]):
        depth = sample.depth[1, camera]
        mask = torch.isin(sample.semantics[1, camera], ACTOR_CLASSES) & (depth > 0) & (depth < 20)
        exposure_boxes = extrapolate_boxes(boxes, time - sample.label_times[1])
        assert exposure_boxes.contains(points[1, camera][mask], 0.03).any(-1).all()
    assert len(sample.times[0].unique()) == 6
    assert boxes.velocity.norm(dim=-1).max() > 1


def test_visible_surfaces_are_occupied_and_the_rays_to_them_are_free(window):
    sample, points = window
    mask = (sample.depth[0] > 0) & (sample.depth[0] < 15) & ~torch.isin(sample.semantics[0], ACTOR_CLASSES)
    midpoints = (points[0] + sample.world_from_camera[0, :, None, None, :3, 3]) / 2
    for positions, should_be_occupied in ((points[0], True), (midpoints, False)):
        voxels, is_inside = GRID.locate_points(positions[mask])
        is_occupied = sample.occupancy[0][voxels[is_inside].unbind(-1)] != FREE_LABEL
        assert (is_occupied == should_be_occupied).float().mean() > 0.97


def test_lidar_points_of_cars_are_inside_boxes():
    streets = Streets("val")
    scan = streets.scan(0, 3)
    car_points = scan.points[scan.classes == streets.point_classes.index("car")]
    assert len(car_points) > 100
    assert scan.boxes.contains(car_points, 0.01).any(-1).float().mean() > 0.99


def test_scenes_are_deterministic_and_differ_by_split_clip_and_seed():
    def load_images(split, clip=0, seed=0):
        return Streets(split, train_scenes=2, seed=seed).load(clip, [0], (28, 56), []).images

    images = load_images("val")
    other_images = [load_images("train"), load_images("val", clip=1), load_images("val", seed=1)]

    assert torch.equal(images, load_images("val"))
    assert all((images != other).float().mean() > 0.9 for other in other_images)


@pytest.mark.parametrize(("key", "value"), [("val_scenes", 0), ("frames", 0), ("seed", -1)])
def test_invalid_argument_is_named(key, value):
    with pytest.raises(UserError, match=f"data.{key} must be .*, got {value}"):
        Streets("val", **{key: value})


def test_compiling_and_cached_processes_render_identical_bytes(tmp_path):
    """A resumed run must get the batches that an uninterrupted one would."""
    code = (
        "import sys; from scene4d.datamodules.generated.street import Streets\n"
        "sample = Streets(train_scenes=1).load(0, [0, 1], (56, 112))\n"
        "sys.stdout.buffer.write(sample.images.numpy().tobytes() + sample.depth.numpy().tobytes())"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    compiling, cached = (subprocess.check_output([sys.executable, "-c", code], env=environment) for _ in range(2))
    assert len(cached) > 100_000
    assert compiling == cached
