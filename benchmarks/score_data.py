"""Seeded inputs of the official metrics. `tests/metrics/official_scores.json` holds the references' results on them."""

import cv2
import numpy as np
import torch
from scipy.spatial.transform import Rotation

from benchmarks.box_data import make_boxes
from scene4d.datamodules.driving.nuscenes.occupancy import Occ3D
from scene4d.geometry.boxes import Boxes

_CLASS_SIZES = np.array([[4.6, 2.0, 1.7], [0.9, 0.8, 1.8], [1.8, 0.8, 1.7]])


def perturb_tracks(keyframes, seed, score_digits):
    """Return tracks from the ground truth of `keyframes`, with noise, gaps, duplicates, new ids and wrong classes."""
    rng = np.random.default_rng(seed)
    tracks = {}
    for key, frame in keyframes.items():
        boxes = frame.ground_truth
        duplicates = boxes.replace(track=boxes.track + 100_000, centre=boxes.centre + 0.9)[boxes.track % 3 == 0]
        boxes = Boxes.cat([boxes, duplicates])
        boxes = boxes[torch.from_numpy(rng.random(len(boxes.label)) < 0.7)]
        count = len(boxes.label)
        track_scores = (boxes.track.numpy() * 0.618 % 1 + rng.normal(0, 0.1, count) * (score_digits > 1)).clip(0, 1)
        tracks[key] = boxes.replace(
            centre=boxes.centre + torch.from_numpy(rng.normal(0, 0.6, (count, 3))),
            track=boxes.track + 200_000 * ((boxes.track % 4 == 0) & (key[1] > boxes.track % 11)),
            label=boxes.label.where(torch.from_numpy(rng.random(count) > 0.03), 1),
            score=torch.from_numpy(track_scores.round(score_digits)),
        )
    return tracks


def generate_waymo_frames(seed, frame_count, object_count):
    """Return each frame's predicted and true boxes: crowds, duplicates, range errors and tied scores, in float32."""
    rng = np.random.default_rng(seed)

    def make_frame_boxes(centre, size, yaw, label, score):
        centre, size, yaw, score = (torch.tensor(values).float().double() for values in (centre, size, yaw, score))
        return make_boxes(centre[:, :2].numpy(), label=label, score=score, yaw=yaw).replace(centre=centre, size=size)

    frames = []
    for _ in range(frame_count):
        crowds = rng.uniform([-20, -50, 0], [70, 50, 2], (object_count // 4 + 1, 3))
        centre = crowds[rng.integers(len(crowds), size=object_count)] + rng.normal(0, [2, 2, 0.1], (object_count, 3))
        label = rng.choice(3, object_count, p=[0.55, 0.35, 0.1])
        size = _CLASS_SIZES[label] * rng.uniform(0.8, 1.2, (object_count, 3))
        yaw = rng.uniform(-np.pi, np.pi, object_count)
        truth = make_frame_boxes(centre, size, yaw, label, np.ones(object_count))

        rows = rng.integers(object_count, size=3 * object_count)
        noise = rng.uniform(0, 1, (len(rows), 1))
        range_errors = (centre[rows] - [1.43, 0, 2.18]) * rng.normal(0, 0.12 * noise)
        predicted = make_frame_boxes(
            centre[rows] + range_errors + rng.normal(0, 0.6 * noise, (len(rows), 3)),
            size[rows] * rng.uniform(0.85, 1.15, (len(rows), 3)),
            yaw[rows] + rng.normal(0, 0.3 * noise[:, 0]) + np.pi * (rng.random(len(rows)) < 0.1),
            np.where(rng.random(len(rows)) < 0.05, rng.integers(3, size=len(rows)), label[rows]),
            rng.normal(1 - noise[:, 0], 0.2).clip(0, 1).round(1 + seed % 3),
        )
        frames.append((predicted, truth))
    return frames


def generate_keyframe_poses(seed, keyframe_count):
    """Return `global_from_vehicle` along a curved, uneven road, and `vehicle_from_lidar`."""
    rng = np.random.default_rng(seed)
    yaws = np.cumsum(rng.normal(0, 0.08, keyframe_count))
    poses = np.tile(np.eye(4), (keyframe_count + 1, 1, 1))
    angles = np.c_[rng.normal(0, 0.04, (keyframe_count + 1, 2)), [*yaws, -np.pi / 2]]
    poses[:, :3, :3] = Rotation.from_euler("xyz", angles).as_matrix()
    poses[:-1, :2, 3] = np.cumsum(4 * np.c_[np.cos(yaws), np.sin(yaws)], 0) + np.array([600, 1600])
    poses[-1, :3, 3] = 0.94, 0, 1.84
    return poses[:-1], poses[-1]


def generate_occupancy(seed):
    """Return Occ3D-sized labels of a ground with blocks on it."""
    rng = np.random.default_rng(seed)
    labels = np.zeros(Occ3D.grid.shape, np.uint8)
    labels[:, :, 1:3] = rng.integers(12, 16, (10, 10, 1)).repeat(20, 0).repeat(20, 1)
    for x, y, length, width, height, label in rng.integers([0, 0, 1, 1, 4, 1], [200, 200, 14, 14, 17, 18], (90, 6)):
        labels[x : x + length, y : y + width, 3:height] = label if label != 9 else 10  # one class is absent
    return torch.from_numpy(labels)


def perturb_occupancy(labels, seed):
    """Return `labels` shifted, with some voxels relabelled, cleared or added."""
    rng = np.random.default_rng(seed)
    predicted = np.roll(labels.numpy(), rng.integers(-3, 4, 2), (0, 1))
    draws = rng.random(predicted.shape)
    is_relabelled = np.where(predicted > 0, draws < 0.1, draws < 0.001)
    predicted = np.where(is_relabelled, rng.integers(1, 7, predicted.shape), predicted) * (draws < 0.8)
    return torch.from_numpy(predicted.astype(np.uint8))


def generate_depth_prediction(seed, size=(48, 160)):
    """Return the depth of a road under a distant background, with smooth noise, an error of scale, and far outliers."""
    rng = np.random.default_rng(seed)
    rows = (np.arange(size[0]) + 0.5) / size[0]
    disparity = np.maximum(0.31 * (rows - 0.46), 0.012)[:, None] * rng.uniform(0.8, 1.2)
    noise = cv2.resize(rng.normal(0, 0.3, (6, 20)), size[::-1])
    return torch.from_numpy(np.exp(noise) / disparity).float()
