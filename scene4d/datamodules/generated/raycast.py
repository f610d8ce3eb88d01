"""A ray caster for scenes of upright boxes and ellipsoids with procedural solid textures.

A scene is a float32 table with one row per shape, made by `make_shape`. Lengths are in metres, and z is up.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32, Int32

from scene4d.geometry.se3 import transform_points
from scene4d.utils.jit import jit

# The columns of a scene, and the values of KIND and PATTERN.
X, Y, Z, HALF_X, HALF_Y, HALF_Z, YAW, KIND, LABEL, RED, GREEN, BLUE, GRAIN, CONTRAST, PATTERN = range(15)
BOX, ELLIPSOID = range(2)
PLAIN, WINDOWS, CABIN = range(3)
_TILE_SIZE = 12  # rays per side of a packet
_SUN_DIRECTION = (0.48, 0.36, 0.8)


class RayHits(NamedTuple):
    """The first intersection of each ray."""

    distance: Float32[np.ndarray, "height width"]  # in multiples of the ray's length; 0 for a miss
    shape_index: Int32[np.ndarray, "height width"]  # the row of the scene; -1 for a miss
    colour: Float32[np.ndarray, "height width 3"]  # shaded RGB in 0..1; black for a miss


def make_shape(
    centre: Sequence[float],
    size: Sequence[float],
    label: int,
    colour: Iterable[float],
    yaw: float = 0.0,
    kind: int = BOX,
    grain: float = 0.5,
    contrast: float = 0.2,
    pattern: int = PLAIN,
) -> list[float]:
    """Make one row of a scene. Its texture is value noise of period `grain` metres and amplitude `contrast`."""
    return [*centre, *(side / 2 for side in size), yaw, kind, label, *colour, grain, contrast, pattern]


def cast_rays(
    scene: Float32[np.ndarray, "shapes 15"],
    world_from_sensor: Float[np.ndarray, "4 4"],
    rays: Float32[np.ndarray, "height width 3"],
    coloured: bool = True,
) -> RayHits:
    """Intersect sensor-frame `rays` with `scene`. For a camera's rays with z = 1, the distance is z-depth."""
    return RayHits(*_cast_rays(scene, np.ascontiguousarray(world_from_sensor, np.float64), rays, coloured))


def voxelise_scene(
    scene: Float32[np.ndarray, "shapes 15"],
    world_from_grid: Float[np.ndarray, "4 4"],
    origin: Sequence[float],
    voxel_size: float,
    grid_shape: Sequence[int],
) -> Int32[np.ndarray, "x y z"]:
    """Return, per voxel, the last shape that contains its centre when dilated by half a voxel, or -1.

    `world_from_grid` must be upright, and `origin` is the grid's minimum corner in its own frame.
    """
    grid_from_world = np.linalg.inv(world_from_grid)
    voxel_scene = scene.astype(np.float64)  # in voxel units, with integer coordinates at voxel centres
    voxel_scene[:, :3] = (transform_points(grid_from_world, voxel_scene[:, :3]) - origin) / voxel_size - 0.5
    voxel_scene[:, HALF_X : HALF_Z + 1] = voxel_scene[:, HALF_X : HALF_Z + 1] / voxel_size + 0.5
    voxel_scene[:, YAW] += math.atan2(grid_from_world[1, 0], grid_from_world[0, 0])
    shape_indices = np.full(grid_shape, -1, np.int32)
    _rasterise_shapes(voxel_scene, shape_indices)
    return shape_indices


@jit(fastmath=True, nogil=True)
def _rasterise_shapes(scene: np.ndarray, shape_indices: np.ndarray) -> None:
    size_x, size_y, size_z = shape_indices.shape
    for index, row in enumerate(scene):
        cos = math.cos(row[YAW])
        sin = math.sin(row[YAW])
        extent_x = abs(cos) * row[HALF_X] + abs(sin) * row[HALF_Y]
        extent_y = abs(sin) * row[HALF_X] + abs(cos) * row[HALF_Y]
        start_z = max(math.ceil(row[Z] - row[HALF_Z]), 0)
        stop_z = min(math.ceil(row[Z] + row[HALF_Z]), size_z)
        for i in range(max(math.ceil(row[X] - extent_x), 0), min(math.ceil(row[X] + extent_x), size_x)):
            for j in range(max(math.ceil(row[Y] - extent_y), 0), min(math.ceil(row[Y] + extent_y), size_y)):
                u = (cos * (i - row[X]) + sin * (j - row[Y])) / row[HALF_X]
                v = (cos * (j - row[Y]) - sin * (i - row[X])) / row[HALF_Y]
                if abs(u) < 1 and abs(v) < 1:
                    for k in range(start_z, stop_z):
                        if row[KIND] == BOX or u * u + v * v + ((k - row[Z]) / row[HALF_Z]) ** 2 < 1:
                            shape_indices[i, j, k] = index


@jit(fastmath=True, nogil=True, error_model="numpy")
def _cast_rays(
    scene: np.ndarray, pose: np.ndarray, rays: np.ndarray, coloured: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Trace the rays in square packets."""
    height, width = rays.shape[:2]
    distances = np.zeros((height, width), np.float32)
    shape_indices = np.full((height, width), -1, np.int32)
    colours = np.zeros((height, width, 3), np.float32)
    local_frames = _compute_local_frames(scene, pose)
    directions = np.empty((3, _TILE_SIZE * _TILE_SIZE), np.float32)
    hit_distances = np.empty(_TILE_SIZE * _TILE_SIZE, np.float32)
    hit_shapes = np.empty(_TILE_SIZE * _TILE_SIZE, np.int32)
    for top in range(0, height, _TILE_SIZE):
        for left in range(0, width, _TILE_SIZE):
            row_count = min(_TILE_SIZE, height - top)
            column_count = min(_TILE_SIZE, width - left)
            ray_count = row_count * column_count
            for ray in range(ray_count):
                i = top + ray // column_count
                j = left + ray % column_count
                for axis in range(3):
                    directions[axis, ray] = (
                        pose[axis, 0] * rays[i, j, 0] + pose[axis, 1] * rays[i, j, 1] + pose[axis, 2] * rays[i, j, 2]
                    )
            _trace_packet(local_frames, directions, ray_count, hit_distances, hit_shapes)
            for ray in range(ray_count):
                index = hit_shapes[ray]
                if index < 0:
                    continue
                i = top + ray // column_count
                j = left + ray % column_count
                distances[i, j] = hit_distances[ray]
                shape_indices[i, j] = index
                if coloured:
                    dx = directions[0, ray]
                    dy = directions[1, ray]
                    dz = directions[2, ray]
                    brightness = _shade_point(scene, local_frames, index, dx, dy, dz, hit_distances[ray])
                    for channel in range(3):
                        colours[i, j, channel] = min(scene[index, RED + channel] * brightness, 1.0)
    return distances, shape_indices, colours


# The helpers are inlined. Otherwise the process that compiles calls separately optimised copies of them, later
# processes call the copies in the cached caller, and under fastmath the two round differently.
@jit(fastmath=True, inline="always")
def _compute_local_frames(scene: np.ndarray, pose: np.ndarray) -> np.ndarray:
    """Return [shapes, 9]: the sensor's position in the shape's frame, the half sizes, cos(yaw), sin(yaw), the kind."""
    local_frames = np.empty((len(scene), 9), np.float32)
    for index, row in enumerate(scene):
        cos = math.cos(row[YAW])
        sin = math.sin(row[YAW])
        x = pose[0, 3] - row[X]
        y = pose[1, 3] - row[Y]
        local_frames[index, 0] = cos * x + sin * y
        local_frames[index, 1] = cos * y - sin * x
        local_frames[index, 2] = pose[2, 3] - row[Z]
        local_frames[index, 3:6] = row[HALF_X : HALF_Z + 1]
        local_frames[index, 6] = cos
        local_frames[index, 7] = sin
        local_frames[index, 8] = row[KIND]
    return local_frames


@jit(fastmath=True, error_model="numpy", inline="always")
def _trace_packet(
    local_frames: np.ndarray, rays: np.ndarray, ray_count: int, hit_distances: np.ndarray, hit_shapes: np.ndarray
) -> None:
    """Find the nearest hit of world-axis `rays` [3, n]. Shapes are culled per packet; the ray loops vectorise."""
    hit_distances[:] = 1e9
    hit_shapes[:] = -1
    mean_x = rays[0, :ray_count].mean()
    mean_y = rays[1, :ray_count].mean()
    mean_z = rays[2, :ray_count].mean()
    radius_xy = radius_z = 0.0  # of the packet's directions around their mean
    for ray in range(ray_count):
        radius_xy = max(radius_xy, (rays[0, ray] - mean_x) ** 2 + (rays[1, ray] - mean_y) ** 2)
        radius_z = max(radius_z, abs(rays[2, ray] - mean_z))
    radius_xy = math.sqrt(radius_xy)
    epsilon = np.float32(1e-12)
    for index in range(len(local_frames)):
        ox = local_frames[index, 0]  # the ray origin
        oy = local_frames[index, 1]
        oz = local_frames[index, 2]
        hx = local_frames[index, 3]  # the half sizes
        hy = local_frames[index, 4]
        hz = local_frames[index, 5]
        cos = local_frames[index, 6]
        sin = local_frames[index, 7]
        t_min, t_max = _clip_to_slab(ox, hx, cos * mean_x + sin * mean_y, radius_xy, 0.0, 1e9)
        t_min, t_max = _clip_to_slab(oy, hy, cos * mean_y - sin * mean_x, radius_xy, t_min, t_max)
        t_min, t_max = _clip_to_slab(oz, hz, mean_z, radius_z, t_min, t_max)
        if t_min > t_max:
            continue
        if local_frames[index, 8] == BOX:
            for ray in range(ray_count):  # the slab method, with (ix, iy, iz) the inverse direction
                ix = np.float32(1) / (cos * rays[0, ray] + sin * rays[1, ray] + epsilon)
                iy = np.float32(1) / (cos * rays[1, ray] - sin * rays[0, ray] + epsilon)
                iz = np.float32(1) / (rays[2, ray] + epsilon)
                t_enter = max(max(-ox * ix - hx * abs(ix), -oy * iy - hy * abs(iy)), -oz * iz - hz * abs(iz))
                t_exit = min(min(-ox * ix + hx * abs(ix), -oy * iy + hy * abs(iy)), -oz * iz + hz * abs(iz))
                is_hit = (t_enter <= t_exit) & (t_enter > 0) & (t_enter < hit_distances[ray])
                hit_distances[ray] = t_enter if is_hit else hit_distances[ray]
                hit_shapes[ray] = np.int32(index) if is_hit else hit_shapes[ray]
        else:  # in coordinates in which the ellipsoid is the unit sphere
            px = ox / hx
            py = oy / hy
            pz = oz / hz
            for ray in range(ray_count):
                dx = (cos * rays[0, ray] + sin * rays[1, ray]) / hx
                dy = (cos * rays[1, ray] - sin * rays[0, ray]) / hy
                dz = rays[2, ray] / hz
                squared_length = dx * dx + dy * dy + dz * dz
                t_closest = -(px * dx + py * dy + pz * dz) / squared_length
                discriminant = (
                    np.float32(1) - (px + t_closest * dx) ** 2 - (py + t_closest * dy) ** 2 - (pz + t_closest * dz) ** 2
                )
                t_enter = t_closest - np.sqrt(abs(discriminant) / squared_length)
                is_hit = (discriminant > 0) & (t_enter > 0) & (t_enter < hit_distances[ray])
                hit_distances[ray] = t_enter if is_hit else hit_distances[ray]
                hit_shapes[ray] = np.int32(index) if is_hit else hit_shapes[ray]


@jit(fastmath=True, error_model="numpy", inline="always")
def _clip_to_slab(
    origin: float, half_size: float, direction: float, radius: float, t_min: float, t_max: float
) -> tuple[float, float]:
    """Narrow [t_min, t_max] to where a ray with a direction within `radius` of `direction` can be in the slab."""
    for slope, clearance in ((direction - radius, half_size - origin), (-direction - radius, half_size + origin)):
        if slope > 1e-9:
            t_max = min(t_max, clearance / slope)
        elif slope < -1e-9:
            t_min = max(t_min, clearance / slope)
        elif clearance < 0:
            t_max = -1.0
    return t_min, t_max


@jit(fastmath=True, error_model="numpy", inline="always")
def _shade_point(
    scene: np.ndarray, local_frames: np.ndarray, index: int, dx: float, dy: float, dz: float, distance: float
) -> float:
    """Return diffuse lighting times texture. Both depend on the surface point alone, so all views of it agree."""
    cos = local_frames[index, 6]
    sin = local_frames[index, 7]
    hx = local_frames[index, 3]
    hy = local_frames[index, 4]
    hz = local_frames[index, 5]
    x = local_frames[index, 0] + distance * (cos * dx + sin * dy)
    y = local_frames[index, 1] + distance * (cos * dy - sin * dx)
    z = local_frames[index, 2] + distance * dz
    # The normal (nx, ny, nz) in the shape's frame, and the texture coordinates (u, v).
    nx = ny = nz = 0.0
    if local_frames[index, 8] == ELLIPSOID:
        gradient_x = x / (hx * hx)
        gradient_y = y / (hy * hy)
        gradient_z = z / (hz * hz)
        length = math.sqrt(gradient_x * gradient_x + gradient_y * gradient_y + gradient_z * gradient_z)
        nx = gradient_x / length
        ny = gradient_y / length
        nz = gradient_z / length
        u = x + 0.7 * y
        v = z - 0.7 * y
    elif hz - abs(z) <= min(hx - abs(x), hy - abs(y)):
        nz = math.copysign(1.0, z)
        u = x
        v = y
    elif hx - abs(x) <= hy - abs(y):
        nx = math.copysign(1.0, x)
        u = y
        v = z
    else:
        ny = math.copysign(1.0, y)
        u = x
        v = z
    sun_x, sun_y, sun_z = _SUN_DIRECTION
    brightness = 0.8 + 0.25 * (sun_x * (cos * nx - sin * ny) + sun_y * (sin * nx + cos * ny) + sun_z * nz)
    if nz == 0 and scene[index, PATTERN] == WINDOWS and abs(u % 3.0 - 1.5) < 0.7 and (z + hz) % 3.2 > 1.6:
        brightness *= 0.6
    elif nz == 0 and scene[index, PATTERN] == CABIN and 0.15 * hz < z < 0.8 * hz and x > -0.5 * hx:
        brightness *= 0.45
    u = u / scene[index, GRAIN]
    v = v / scene[index, GRAIN]
    noise = _sample_value_noise(u, v, index) + 0.5 * _sample_value_noise(3.1 * u, 3.1 * v, index + 7919)
    return brightness * (1 + scene[index, CONTRAST] * noise)


@jit(fastmath=True, inline="always")
def _sample_value_noise(u: float, v: float, seed: int) -> float:
    """Interpolate hashed lattice values in -1..1, with smoothstep weights."""
    i = math.floor(u)
    j = math.floor(v)
    fraction_u = u - i
    fraction_v = v - j
    alpha_u = fraction_u * fraction_u * (3 - 2 * fraction_u)
    alpha_v = fraction_v * fraction_v * (3 - 2 * fraction_v)
    first_row = _hash_lattice_point(i, j, seed) * (1 - alpha_u) + _hash_lattice_point(i + 1, j, seed) * alpha_u
    second_row = _hash_lattice_point(i, j + 1, seed) * (1 - alpha_u) + _hash_lattice_point(i + 1, j + 1, seed) * alpha_u
    return first_row * (1 - alpha_v) + second_row * alpha_v


@jit(inline="always")
def _hash_lattice_point(i: int, j: int, seed: int) -> float:
    state = (i * 374761393 + j * 668265263 + seed * 1442695041) & 0xFFFFFFFF
    state = (state ^ (state >> 13)) * 1274126177
    return ((state >> 16) & 0xFFFF) / 32767.5 - 1
