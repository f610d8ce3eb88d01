"""A generated orbit around a textureless cabinet, in irregular steps."""

import numpy as np

from scene4d.datamodules.generated import raycast
from scene4d.geometry.cameras import Camera
from scene4d.io.indoor import Frame


def render_cabinet_orbit(frame_count, max_step_degrees, seed=0, width=320):
    """Return frames from 1.5 m that look down at a plain box on a plain floor, with hand shake and sensor noise."""
    rng = np.random.default_rng(seed)
    floor = raycast.make_shape((0, 0, -0.05), (12, 12, 0.1), 0, (0.5, 0.5, 0.5), contrast=0.0)
    cabinet = raycast.make_shape((0, 0, 0.35), (0.8, 0.45, 0.7), 1, (0.9, 0.9, 0.85), contrast=0.0)
    scene = np.array([floor, cabinet], np.float32)
    camera = Camera.pinhole(0.83 * width, 0.83 * width, (width - 1) / 2, 0.375 * width - 0.5, width, width * 3 // 4)
    rays = camera.compute_rays().numpy()
    frames = []
    for index, angle in enumerate(0.6 + np.radians(rng.uniform(0.15, 1, frame_count) * max_step_degrees).cumsum()):
        position = np.array([1.3 * np.cos(angle), 1.3 * np.sin(angle), 1.3]) + rng.normal(0, 0.03, 3)
        forward = rng.normal([0, 0, 0.35], 0.05) - position
        right = np.cross(forward, [0, 0, 1])
        axes = np.array([right, np.cross(forward, right), forward])
        pose = np.eye(4)
        pose[:3] = np.column_stack([(axes / np.linalg.norm(axes, axis=1, keepdims=True)).T, position])
        hits = raycast.cast_rays(scene, pose, rays)
        image = (255 * hits.colour + rng.normal(0, 3, hits.colour.shape)).clip(0, 255).astype(np.uint8)
        depth = (hits.distance + rng.normal(0, 0.002, hits.distance.shape) * hits.distance**2) * (hits.distance < 4)
        frames.append(Frame(index, float(index), image, camera, depth.astype(np.float32), pose))
    return frames
