"""Several generated rooms in a row, and one trajectory through them all."""

import numpy as np
from scipy.spatial.transform import Rotation

from scene4d.datamodules.generated import raycast
from scene4d.datamodules.generated.room import Room
from scene4d.geometry.se3 import interpolate_pose

_ROOM_FRAME_COUNT = 240
_PASSAGE_FRAME_COUNT = 60  # from one room to the next
_CLEARANCE_M = 0.4
_WALL_GAP_M = 0.4


class Storey(Room):
    """Walls and furniture that block the trajectory are left out, so that each room opens into the next."""

    def __init__(self, room_count, width=480):
        super().__init__(0, _ROOM_FRAME_COUNT, width)
        scenes = []
        poses = []
        passage_poses = []
        x_offset = 0.0
        for seed in range(room_count):
            room = Room(seed, _ROOM_FRAME_COUNT, 16)
            room_poses = np.array(list(room.poses.values()))
            room_poses[:, 0, 3] += x_offset
            room.scene[:, raycast.X] += x_offset
            scenes.append(room.scene)
            passage = _interpolate_passage(poses[-1], room_poses[0]) if poses else []
            passage_poses += passage
            poses += [*passage, *room_poses]
            x_offset += room.size[0] + _WALL_GAP_M
        passage_positions = np.array([pose[:3, 3] for pose in passage_poses]).reshape(-1, 3)
        self.scene = np.array([shape for shape in np.concatenate(scenes) if not _is_blocking(shape, passage_positions)])
        self.poses = dict(enumerate(poses))
        self.times = [index / 30 for index in range(len(poses))]
        self._labels = np.append(self.scene[:, raycast.LABEL], 255).astype(np.uint8)


def _interpolate_passage(start_pose, end_pose):
    """Return the poses strictly between the two, with cosine easing."""
    alphas = (1 - np.cos(np.linspace(0, np.pi, _PASSAGE_FRAME_COUNT + 2)[1:-1])) / 2
    return [interpolate_pose(start_pose, end_pose, alpha) for alpha in alphas]


def _is_blocking(shape, positions):
    local_positions = (positions - shape[:3]) @ Rotation.from_euler("z", shape[raycast.YAW]).as_matrix()
    return (np.abs(local_positions) < shape[raycast.HALF_X : raycast.HALF_Z + 1] + _CLEARANCE_M).all(1).any()
