"""One generated street: the road, the scenery, the actors, and the ego vehicle with its sensors.

Road coordinates are (station, offset): metres along the centre line, and metres to its left. The street frame has z up.
The order of the random draws defines each scene, so changing it changes the dataset.
"""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Complex, Float32, Float64, Int64
from scipy.spatial.transform import Rotation

from scene4d.datamodules.generated import raycast
from scene4d.datamodules.generated.raycast import BOX, CABIN, ELLIPSOID, PLAIN, WINDOWS, make_shape

CLASSES = ("road", "sidewalk", "terrain", "building", "vegetation", "pole", "car", "truck", "person")
ROAD, SIDEWALK, TERRAIN, BUILDING, VEGETATION, POLE, CAR, TRUCK, PERSON = range(len(CLASSES))
CAMERAS = ("front", "front_left", "back_left", "back", "back_right", "front_right")
_CAMERA_YAWS = np.radians([0, 55, 110, 180, -110, -55])
_CAMERA_POSITIONS_XY = np.array([[1.7, 0], [1.5, 0.5], [1.0, 0.5], [0.0, 0], [1.0, -0.5], [1.5, -0.5]])
_BODY_FROM_CAMERA = np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0]])  # forward, left, up from OpenCV's axes
_LANE_WIDTH_M = 3.5
_SEGMENT_LENGTH_M = 7.0
_MARGIN_M = 70.0  # of scenery before the start and after the end of the drive
_MAX_SPEED = 13.0  # m/s
_TYPICAL_SIZES = {CAR: (4.4, 1.85, 1.55), TRUCK: (7.5, 2.4, 3.1), PERSON: (0.55, 0.65, 1.75)}
# The two shapes of an actor: (centre along its length, length, width, bottom, top) as fractions of its box; a pattern.
_ACTOR_LAYOUTS = {
    CAR: ((0, 1, 1, 0, 0.55, PLAIN), (-0.1, 0.55, 0.9, 0.5, 1, CABIN)),
    TRUCK: ((-0.13, 0.74, 1, 0, 1, PLAIN), (0.375, 0.25, 0.95, 0, 0.75, CABIN)),
    PERSON: ((0, 1, 1, 0, 0.88, PLAIN), (0.1, 0.45, 0.4, 0.84, 1, PLAIN)),
}
_HEAD_COLOUR = (0.75, 0.58, 0.48)

_Shapes = list[list[float]]


@dataclass
class ActorStates:
    """Every object that has a box, at one time, in the street frame."""

    centre: Float64[np.ndarray, "n 3"]
    size: Float64[np.ndarray, "n 3"]
    yaw: Float64[np.ndarray, "n"]
    velocity: Float64[np.ndarray, "n 2"]
    label: Int64[np.ndarray, "n"]  # index into `CLASSES`


class Road:
    """A centre line whose heading is a sinusoid of the station."""

    def __init__(self, rng: np.random.Generator, start_station: float, end_station: float) -> None:
        self._amplitude = rng.uniform(-0.9, 0.9)
        self._phase = rng.uniform(0, 2 * math.pi)
        self._wavenumber = 2 * math.pi / rng.uniform(200, 320)
        self._stations = np.arange(math.floor(start_station), end_station + 1, 0.25)
        headings = self.compute_heading(self._stations - 0.125)  # the midpoint rule
        self._centre_line = np.cumsum(0.25 * np.exp(1j * headings))
        self._centre_line -= np.interp(0, self._stations, self._centre_line)

    def compute_heading(self, station: np.ndarray) -> np.ndarray:
        """Return the road's yaw in radians."""
        return self._amplitude * np.sin(self._wavenumber * station + self._phase)

    def compute_position(self, station: np.ndarray, offset: np.ndarray) -> Complex[np.ndarray, "..."]:
        """Convert road coordinates to the street frame, as x + iy."""
        centre = np.interp(station, self._stations, self._centre_line)
        return centre + 1j * offset * np.exp(1j * self.compute_heading(station))

    def transform_to_street(self, shapes: _Shapes) -> Float64[np.ndarray, "shapes 15"]:
        """Convert shapes whose x and y are road coordinates to the street frame, aligned with the road."""
        table = np.array(shapes)
        stations = table[:, raycast.X].copy()
        positions = self.compute_position(stations, table[:, raycast.Y])
        table[:, raycast.X] = positions.real
        table[:, raycast.Y] = positions.imag
        table[:, raycast.YAW] = self.compute_heading(stations)
        return table


class SensorRig:
    """Six cameras and a LiDAR. The rig's scale, and each camera's orientation, zoom, delay and gain, are random."""

    def __init__(self, rng: np.random.Generator) -> None:
        scale = rng.uniform(0.8, 1.35)
        euler_angles = rng.uniform(-1, 1, (6, 3)) * np.radians([6, 3, 1])
        euler_angles[:, 0] += _CAMERA_YAWS
        positions = scale * np.c_[_CAMERA_POSITIONS_XY, np.full(6, 1.55)] + rng.normal(0, 0.01, (6, 3))
        self.vehicle_from_camera = np.tile(np.eye(4), (6, 1, 1))
        self.vehicle_from_camera[:, :3, :3] = Rotation.from_euler("ZYX", euler_angles).as_matrix() @ _BODY_FROM_CAMERA
        self.vehicle_from_camera[:, :3, 3] = positions
        self.lidar_position = scale * np.array([0.9, 0, 1.85])  # in the vehicle frame
        self.focal_scales = rng.uniform(0.93, 1.07, 6)
        self.exposure_delays = np.r_[0, np.arange(1, 6) * 0.008 + rng.uniform(-0.003, 0.003, 5)]  # seconds
        self.colour_gains = rng.uniform(0.96, 1.04, (6, 3))


class StreetWorld:
    """A street that is long enough for a drive of `duration` seconds."""

    def __init__(self, rng: np.random.Generator, duration: float) -> None:
        self._rng = rng
        self._mean_speed = rng.uniform(2, _MAX_SPEED)
        # The ego speed is the mean times 1 + amplitude * cos(frequency * time + phase).
        self._speed_modulation = (rng.uniform(0, 0.3), rng.uniform(0.5, 1.2), rng.uniform(0, 2 * math.pi))
        self._start = -_MARGIN_M
        self._end = self._mean_speed * duration + _MARGIN_M
        self._max_travel = _MAX_SPEED * duration
        self._road = Road(rng, self._start - 2 * self._max_travel - 30, self._end + 2 * self._max_travel + 30)
        self.horizon_colour = rng.uniform(0.7, 0.9) * np.array([0.95, 0.97, 1.0])
        self.zenith_colour = self.horizon_colour * (1 - rng.uniform(0.1, 1) * np.array([0.6, 0.35, 0.05]))
        self.rig = SensorRig(rng)
        lane_offsets = [_LANE_WIDTH_M * lane for lane in range(-rng.integers(2), 2 + rng.integers(2))]
        kerb_offsets = (lane_offsets[0] - _LANE_WIDTH_M / 2 - 2.3, lane_offsets[-1] + _LANE_WIDTH_M / 2 + 2.3)
        self._generate_actors(lane_offsets, kerb_offsets)
        roadside = self._generate_roadside(kerb_offsets[0], -1) + self._generate_roadside(kerb_offsets[1], 1)
        grass_colour = rng.uniform([0.3, 0.38, 0.22], [0.45, 0.48, 0.3])
        terrain = make_shape((0, 0, -0.06), (2 * self._end + 600,) * 2 + (0.08,), TERRAIN, grass_colour, grain=2.0)
        paving = self._generate_paving(lane_offsets, kerb_offsets)
        # The ground is last, so that it labels the voxels that it shares with the objects on it.
        self._static_shapes = np.concatenate(
            [self._road.transform_to_street(roadside), [terrain], self._road.transform_to_street(paving)]
        )

    def compute_street_from_vehicle(self, time: float) -> Float64[np.ndarray, "4 4"]:
        """Return the ego pose at `time` seconds."""
        station = np.array(self._compute_ego_station(time))
        position = self._road.compute_position(station, np.zeros(()))
        heading = self._road.compute_heading(station)
        cos = math.cos(heading)
        sin = math.sin(heading)
        pose = np.eye(4)
        pose[:2] = np.array([[cos, -sin, 0, position.real], [sin, cos, 0, position.imag]])
        return pose

    def compute_actor_states(self, time: float) -> ActorStates:
        """Return the actors at `time` seconds. Velocities are central differences."""
        step = 0.05
        previous, position, following = (
            self._road.compute_position(self._compute_actor_stations(time + dt), self._actor_offsets)
            for dt in (-step, 0, step)
        )
        velocity = (following - previous) / (2 * step)
        return ActorStates(
            centre=np.stack([position.real, position.imag, self._actor_base_heights + self._actor_sizes[:, 2] / 2], -1),
            size=self._actor_sizes,
            yaw=self._road.compute_heading(self._compute_actor_stations(time)) + self._actor_relative_yaws,
            velocity=np.stack([velocity.real, velocity.imag], -1),
            label=self._actor_labels,
        )

    def build_scene(self, time: float) -> Float32[np.ndarray, "shapes 15"]:
        """Return the ray caster's scene at `time` seconds. Rows 2i and 2i + 1 are actor i."""
        actors = self.compute_actor_states(time)
        shapes = self._actor_shapes.copy()
        centres = (actors.centre[:, 0] + 1j * actors.centre[:, 1])[:, None]
        positions = centres + shapes[..., raycast.X] * np.exp(1j * actors.yaw)[:, None]
        shapes[..., raycast.X] = positions.real
        shapes[..., raycast.Y] = positions.imag
        shapes[..., raycast.YAW] = actors.yaw[:, None]
        return np.concatenate([shapes.reshape(-1, shapes.shape[-1]), self._static_shapes], dtype=np.float32)

    def _compute_ego_station(self, time: float) -> float:
        amplitude, frequency, phase = self._speed_modulation
        modulation_integral = amplitude / frequency * (math.sin(frequency * time + phase) - math.sin(phase))
        return self._mean_speed * (time + modulation_integral)

    def _compute_actor_stations(self, time: float) -> np.ndarray:
        own_motion = self._actor_start_stations + self._actor_speeds * time
        return own_motion + self._actor_follows_ego * self._compute_ego_station(time)

    def _sample_stations(self, min_spacing: float, max_spacing: float, margin: float = 0.0) -> np.ndarray:
        """Sample stations with uniformly random spacing along the street, extended by `margin` at both ends."""
        start = self._start - margin
        end = self._end + margin
        stations = start + np.cumsum(self._rng.uniform(min_spacing, max_spacing, int((end - start) / min_spacing) + 1))
        return stations[stations < end]

    def _generate_paving(self, lane_offsets: list[float], kerb_offsets: tuple[float, float]) -> _Shapes:
        """Return the road surface, lane markings and sidewalks, in road coordinates."""
        road_colour = [self._rng.uniform(0.28, 0.42)] * 3
        sidewalk_colour = self._rng.uniform(0.5, 0.6) * np.array([1, 0.97, 0.92])
        road_centre = sum(kerb_offsets) / 2
        road_width = kerb_offsets[1] - kerb_offsets[0]
        length = _SEGMENT_LENGTH_M * 1.4  # segments overlap, so that bends have no gaps
        road = []
        sidewalks = []
        for index, station in enumerate(np.arange(self._start - 20, self._end + 20, _SEGMENT_LENGTH_M)):
            z_bias = 0.001 * (index % 2)  # prevents z-fighting in the overlaps
            centre = (station, road_centre, z_bias - 0.05)
            road.append(make_shape(centre, (length, road_width, 0.1), ROAD, road_colour, grain=1.5))
            for offset in lane_offsets[:-1]:
                road.append(make_shape((station, offset + _LANE_WIDTH_M / 2, 0), (3, 0.18, 0.01), ROAD, [0.75] * 3))
            for offset in (kerb_offsets[0] - 1.5, kerb_offsets[1] + 1.5):
                centre = (station, offset, 0.02 + z_bias)
                sidewalks.append(make_shape(centre, (length, 3, 0.2), SIDEWALK, sidewalk_colour, grain=1.0))
        return road + sidewalks

    def _generate_roadside(self, kerb_offset: float, side: int) -> _Shapes:
        """Return the buildings, trees and poles of the right (`side` = -1) or left (1) side, in road coordinates."""
        rng = self._rng
        shapes = []
        lot_stations = self._sample_stations(10, 24)
        for station, lot_length in zip(lot_stations[:-1], np.diff(lot_stations), strict=True):
            if rng.random() < 0.8:
                size = (lot_length - rng.uniform(0.5, 4), rng.uniform(7, 11), rng.uniform(4, 16))
                offset = kerb_offset + side * (3 + rng.uniform(1, 5) + size[1] / 2)
                colour = rng.uniform(0.4, 0.7) + rng.uniform(-0.1, 0.1, 3)
                centre = (station + lot_length / 2, offset, size[2] / 2)
                shapes.append(make_shape(centre, size, BUILDING, colour, grain=2.0, contrast=0.1, pattern=WINDOWS))
        for station in self._sample_stations(10, 35):
            offset = kerb_offset + side * 2.6
            crown_size = rng.uniform(2.5, 4)
            trunk_height = rng.uniform(2.2, 3)
            colour = rng.uniform([0.2, 0.35, 0.15], [0.35, 0.5, 0.25])
            centre = (station, offset, trunk_height / 2)
            shapes.append(make_shape(centre, (0.35, 0.35, trunk_height), VEGETATION, (0.35, 0.27, 0.2)))
            centre = (station, offset, trunk_height + 0.4 * crown_size)
            size = (crown_size, crown_size, crown_size)
            shapes.append(make_shape(centre, size, VEGETATION, colour, kind=ELLIPSOID, grain=0.7, contrast=0.25))
        for station in self._sample_stations(20, 40):
            shapes.append(make_shape((station, kerb_offset + side * 0.3, 2.5), (0.2, 0.2, 5), POLE, (0.45, 0.46, 0.5)))
        return shapes

    def _generate_actors(self, lane_offsets: list[float], kerb_offsets: tuple[float, float]) -> None:
        """Generate traffic, parked cars and pedestrians. A lane has one speed, so that no vehicles collide."""
        rng = self._rng
        rows = []  # (start station, offset, speed, follows the ego vehicle, faces backwards, label)
        for lane_offset in lane_offsets:
            is_ego_lane = lane_offset == 0
            speed = 0.0 if is_ego_lane else rng.uniform(3, _MAX_SPEED) * (1 if lane_offset < 0 else -1)
            for station in self._sample_stations(11, 60, 0 if is_ego_lane else self._max_travel):
                if not is_ego_lane or abs(station) > 9:
                    label = TRUCK if rng.random() < 0.25 else CAR
                    offset = lane_offset + rng.uniform(-0.3, 0.3)
                    rows.append((station, offset, speed, is_ego_lane, lane_offset > 0, label))
        for kerb_offset, side in zip(kerb_offsets, (-1, 1), strict=True):
            for station in self._sample_stations(6, 45):
                rows.append((station, kerb_offset - side * 1.15, 0, False, side > 0, CAR))
            for station in self._sample_stations(4, 40):
                speed = rng.uniform(0.7, 1.7) * rng.choice([-1, 0, 1])
                rows.append((station, kerb_offset + side * rng.uniform(0.8, 2.1), speed, False, speed < 0, PERSON))
        *motion_columns, faces_backwards, labels = np.array(rows).T
        self._actor_start_stations, self._actor_offsets, self._actor_speeds, self._actor_follows_ego = motion_columns
        self._actor_relative_yaws = math.pi * faces_backwards
        self._actor_labels = labels.astype(np.int64)
        typical_sizes = np.array([_TYPICAL_SIZES[label] for label in self._actor_labels])
        self._actor_sizes = typical_sizes * rng.uniform(0.92, 1.08, (len(rows), 3))
        self._actor_base_heights = np.where(self._actor_labels == PERSON, 0.12, 0.0)  # pedestrians are on the sidewalk
        actors = zip(self._actor_labels, self._actor_sizes, self._actor_base_heights, strict=True)
        self._actor_shapes = np.array([self._generate_actor_shapes(*actor) for actor in actors])

    def _generate_actor_shapes(self, label: int, size: np.ndarray, base_height: float) -> _Shapes:
        """Return two shapes, relative to the actor's ground position, that together span its box."""
        body_colour = self._rng.uniform(0.15, 0.75, 3)
        kind = ELLIPSOID if label == PERSON else BOX
        shapes = []
        for index, (centre_x, length, width, bottom, top, pattern) in enumerate(_ACTOR_LAYOUTS[label]):
            centre = (centre_x * size[0], 0, base_height + (bottom + top) / 2 * size[2])
            colour = _HEAD_COLOUR if label == PERSON and index == 1 else body_colour
            shape_size = size * (length, width, top - bottom)
            shapes.append(make_shape(centre, shape_size, label, colour, kind=kind, contrast=0.08, pattern=pattern))
        return shapes
