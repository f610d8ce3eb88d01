"""Frames of a few shapes on a floor at z = 0."""

import numpy as np

from scene4d.datamodules.generated import raycast
from scene4d.geometry.cameras import Camera
from scene4d.io.indoor import Frame


def make_box(centre, size):
    return raycast.make_shape(centre, size, 0, (0.5, 0.5, 0.5))


FLOOR = make_box((0, 0, -0.1), (100, 100, 0.2))


def make_look_at_pose(position, target):
    """Return the `world_from_camera` of an upright camera."""
    forward = np.subtract(target, position) / np.linalg.norm(np.subtract(target, position))
    right = np.cross(forward, [0, 0, 1])
    right /= np.linalg.norm(right)
    pose = np.eye(4)
    pose[:3] = np.column_stack([right, np.cross(forward, right), forward, position])
    return pose


def make_orbit(radius, height, target, pose_count):
    angles = np.arange(pose_count) * 2 * np.pi / pose_count
    positions = [(target[0] + radius * np.cos(angle), target[1] + radius * np.sin(angle), height) for angle in angles]
    return [make_look_at_pose(position, target) for position in positions]


def render_frames(shapes, poses, width=160):
    height = width * 3 // 4
    camera = Camera.pinhole(0.8 * width, 0.8 * width, (width - 1) / 2, (height - 1) / 2, width, height)
    frames = []
    for index, pose in enumerate(poses):
        hits = raycast.cast_rays(np.array(shapes, np.float32), pose, camera.compute_rays().numpy())
        depth = np.where(hits.shape_index >= 0, hits.distance, 0).astype(np.float32)
        frames.append(Frame(index, float(index), (hits.colour * 255).astype(np.uint8), camera, depth, pose))
    return frames
