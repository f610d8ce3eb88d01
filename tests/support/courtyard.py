"""A world in closed form, for dataset fixtures: a vehicle turns fast on flat ground inside a cylindrical wall."""

import io

import numpy as np
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

WALL_CENTRE = np.array([1000.0, -2000.0])
WALL_RADIUS = 30.0
SPEED = 15.0
YAW_RATE = 0.5
PEDESTRIAN_VELOCITY = np.array([1.0, 2.0, 0.0])
PEDESTRIAN_SIZE = (0.8, 0.6, 1.8)
PEDESTRIAN_YAW = 0.7
VEHICLE_FROM_FORWARD_CAMERA = np.array([[0.0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]])


def make_pose(yaw, position):
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_euler("z", yaw).as_matrix()
    pose[:3, 3] = position
    return pose


def get_vehicle_pose(seconds):
    """Return `global_from_vehicle`."""
    yaw = 1 + YAW_RATE * seconds
    turn_radius = SPEED / YAW_RATE
    position = WALL_CENTRE + turn_radius * np.array([np.sin(yaw) - np.sin(1), np.cos(1) - np.cos(yaw)])
    return make_pose(yaw, [*position, 0])


def get_pedestrian_pose(seconds):
    """Return `global_from_box` of a box that is ahead of the vehicle at first. It gives no LiDAR returns."""
    start_position = np.array([*WALL_CENTRE + np.array([8, 15]), 0.9])
    return make_pose(PEDESTRIAN_YAW, start_position + seconds * PEDESTRIAN_VELOCITY)


def make_vehicle_from_camera(index, count):
    """Return the extrinsics of one of `count` cameras that look all around, clockwise from the front."""
    return make_pose(-2 * np.pi * index / count, [1.0, 0.1 * index, 1.6]) @ VEHICLE_FROM_FORWARD_CAMERA


def cast_rays(origins, directions):
    """Return the distance along each unit ray to the ground or the wall."""
    offsets = origins[..., :2] - WALL_CENTRE
    planar_directions = directions[..., :2]
    # |offset + t * direction|^2 = radius^2 is a t^2 + 2 b t + c = 0.
    a = (planar_directions**2).sum(-1)
    b = (offsets * planar_directions).sum(-1)
    c = (offsets**2).sum(-1) - WALL_RADIUS**2
    ground_distances = origins[..., 2] / np.maximum(-directions[..., 2], 1e-9)
    return np.minimum((np.sqrt(b * b - a * c) - b) / a, ground_distances)


def simulate_scan(vehicle_from_lidar, seconds, column_count=240):
    """Return points in the LiDAR frame, 16 for each column in turn. `seconds` is one time, or one per column."""
    azimuths = np.linspace(0, 2 * np.pi, column_count, False)
    azimuth, pitch = np.meshgrid(azimuths, np.linspace(-0.25, 0.15, 16), indexing="ij")
    rays = np.stack([np.cos(pitch) * np.cos(azimuth), np.cos(pitch) * np.sin(azimuth), np.sin(pitch)], -1)
    global_from_lidar = np.array([get_vehicle_pose(time) @ vehicle_from_lidar for time in np.atleast_1d(seconds)])
    distances = cast_rays(global_from_lidar[:, None, :3, 3], rays @ global_from_lidar[:, :3, :3].swapaxes(1, 2))
    return (rays * distances[..., None]).reshape(-1, 3)


def compute_surface_distances(points):
    """Return each global point's distance from the ground or the wall."""
    points = np.asarray(points)
    wall_distances = np.abs(np.linalg.norm(points[:, :2] - WALL_CENTRE, axis=1) - WALL_RADIUS)
    return np.minimum(np.abs(points[:, 2]), wall_distances)


def compute_scan_error(scan):
    """Return the largest distance of a scan's points from the true surfaces."""
    global_points = scan.points.double() @ scan.global_from_vehicle[:3, :3].T + scan.global_from_vehicle[:3, 3]
    return compute_surface_distances(global_points).max()


def compute_depth_errors(sample, frame, zero_us=0, readout=(0, 0)):
    """Return the relative error of every seventh labelled pixel, against its true ray at its own readout time."""
    camera = sample.dense_camera
    camera_rays = camera.compute_rays().double().numpy()
    errors = []
    for index, depth in enumerate(sample.depth[frame].numpy()):
        rows, columns = (indices[::7] for indices in np.nonzero(depth))
        times = (int(sample.start_us) - zero_us) / 1e6 + float(sample.times[frame, index])
        times += ((np.c_[columns, rows] + 0.5) / [camera.width, camera.height] - 0.5) @ np.asarray(readout)
        global_from_vehicle = np.array([get_vehicle_pose(time) for time in times])
        global_from_camera = global_from_vehicle @ sample.vehicle_from_camera[index].double().numpy()
        rays = camera_rays[index, rows, columns]
        ray_lengths = np.linalg.norm(rays, axis=1)
        directions = np.einsum("nij,nj->ni", global_from_camera[:, :3, :3], rays / ray_lengths[:, None])
        expected_distances = cast_rays(global_from_camera[:, :3, 3], directions)
        errors.append(np.abs(depth[rows, columns] * ray_lengths / expected_distances - 1))
    return np.concatenate(errors)


def assert_poses_match(sample, zero_us=0):
    start_time = (int(sample.start_us) - zero_us) / 1e6
    vehicle_poses = [[get_vehicle_pose(start_time + time) for time in times] for times in sample.times.tolist()]
    expected = torch.from_numpy(np.array(vehicle_poses)) @ sample.vehicle_from_camera.double()
    actual = sample.global_from_world @ sample.world_from_camera.double()
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


def assert_pedestrian_matches(sample, frame, zero_us=0):
    """Assert that the pedestrian is the frame's only box."""
    boxes = sample.boxes[frame]
    boxes = boxes[boxes.valid].transform(sample.global_from_world @ sample.world_from_vehicle[frame].double())
    time = (int(sample.start_us) - zero_us) / 1e6 + float(sample.label_times[frame])
    np.testing.assert_allclose(boxes.centre, [get_pedestrian_pose(time)[:3, 3]], atol=5e-3, rtol=0)
    np.testing.assert_allclose(boxes.velocity, [PEDESTRIAN_VELOCITY[:2]], atol=0.05)
    np.testing.assert_allclose(boxes.size, [PEDESTRIAN_SIZE], atol=1e-6)
    np.testing.assert_allclose(boxes.yaw, [PEDESTRIAN_YAW], atol=1e-3)


def encode_jpeg(red, size=(64, 48)):
    """Return a uniform image whose red channel identifies it."""
    encoded = io.BytesIO()
    Image.new("RGB", size, (red, 128, 0)).save(encoded, "JPEG", quality=95)
    return encoded.getvalue()


def compute_mean_red(sample):
    """Return the [t, c] values that were passed to `encode_jpeg`."""
    return sample.images[:, :, 0].float().mean((-1, -2)).numpy()
