"""Accuracy and CPU time of the exports for planners, beside SciPy and, if it is installed, Open3D.

python -m benchmarks.planning ROOM_COUNT|RECORDING|MAP.safetensors ...

A number is a storey of that many generated rooms. A recording is mapped with its own poses.
"""

import importlib.util
import sys
import time

import numpy as np
from scipy import ndimage

from benchmarks.freeocc.room_surfaces import compute_shape_distances
from benchmarks.freeocc.storey import Storey
from scene4d.datamodules.indoor.recordings import open_recording
from scene4d.freeocc import Mapper
from scene4d.freeocc.exports.esdf import compute_esdf
from scene4d.freeocc.exports.floor_plan import build_floor_plan
from scene4d.freeocc.exports.mesh import IncrementalMesher
from scene4d.freeocc.exports.navigation import Navigator
from scene4d.freeocc.mapping.gaussian_optimiser import AnchoredUpdate
from scene4d.freeocc.projection.projector import grid_around, project
from scene4d.freeocc.slam.given import GivenPoses
from scene4d.freeocc.storage import load_map
from scene4d.io.occupancy import FREE, OCCUPIED

ROBOT_RADIUS_M = 0.22
SAMPLE_COUNT = 50_000
STOREY_FRAME_STRIDE = 6


def time_call(name, function, warms_up=True):
    """Print the CPU time of `function`, summed over threads, and return its result."""
    if warms_up:
        function()
    start = time.process_time()
    result = function()
    print(f"  {name:42}{1e3 * (time.process_time() - start):9.0f} ms")
    return result


def map_frames(frames):
    with Mapper(GivenPoses(), update=AnchoredUpdate(steps=0), device="cpu") as mapper:
        for frame in frames:
            mapper.add(frame)
        mapper.finish()
    return mapper.map


def build_open3d_mesh(scene_map):
    """Fuse the same keyframes with Open3D's voxel block grid, without colour, and return the vertices."""
    from open3d import core, t

    grid = t.geometry.VoxelBlockGrid(
        ("tsdf", "weight"), (core.float32,) * 2, ((1,), (1,)), scene_map.spacing, 8, 50_000
    )
    for keyframe in scene_map.keyframes:
        depth = t.geometry.Image(core.Tensor(keyframe.depth))
        matrices = (keyframe.camera.compute_matrix().double().numpy(), np.linalg.inv(keyframe.world_from_camera))
        view = (*map(core.Tensor, matrices), 1.0, 8.0, 4.0)
        grid.integrate(grid.compute_unique_block_coordinates(depth, *view), depth, *view)
    return grid.extract_triangle_mesh(weight_threshold=0.5).vertex.positions.numpy()


def print_mesh_errors(scene, vertices):
    errors = np.abs(compute_shape_distances(scene, vertices[:: len(vertices) // SAMPLE_COUNT + 1]).min(0))
    print(f"    error: mean {1e3 * errors.mean():.1f} mm; {(errors < 0.01).mean():.1%} of vertices within 1 cm")


def benchmark_mesh(scene_map, scene):
    IncrementalMesher(scene_map, 0.5).build_mesh()  # compiles
    mesher = IncrementalMesher(scene_map)
    mesh = time_call("mesh", mesher.build_mesh, warms_up=False)
    print(f"    {len(mesh.faces):,} faces")
    if scene is not None:
        print_mesh_errors(scene, mesh.vertices)
    scene_map.record_change(scene_map.frustum_boxes[-1])
    time_call("mesh, after a change in one view", mesher.build_mesh, warms_up=False)
    if importlib.util.find_spec("open3d"):
        importlib.import_module("open3d")
        vertices = time_call("mesh, Open3D", lambda: build_open3d_mesh(scene_map), warms_up=False)
        if scene is not None:
            print_mesh_errors(scene, vertices)


def benchmark_esdf(scene_map, scene):
    occupancy = project(scene_map, grid_around(scene_map.extent(), 0.08), device="cpu")
    is_occupied = occupancy.state == OCCUPIED
    is_free = occupancy.state == FREE
    field = time_call(f"distance field, {is_free.size:,} voxels", lambda: compute_esdf(occupancy))
    outside, inside = time_call(
        "distance field, SciPy",
        lambda: [ndimage.distance_transform_edt(mask, 0.08) for mask in (~is_occupied, is_occupied)],
        warms_up=False,
    )
    if np.nanmax(np.abs(field.distance - np.where(is_occupied, 0.04 - inside, outside - 0.04))) > 1e-4:
        sys.exit("The distance field differs from SciPy's.")
    if scene is not None:
        stride = is_free.sum() // SAMPLE_COUNT + 1
        points = (np.argwhere(is_free)[::stride] + 0.5) * 0.08 + field.grid.origin
        errors = field.distance[is_free][::stride] - compute_shape_distances(scene, points).min(0)
        print(f"    {(np.abs(errors) <= 0.08).mean():.1%} of free voxels within one voxel of the true distance")


def benchmark_floor_plan(scene_map, is_generated):
    plan = time_call("floor plan", lambda: build_floor_plan(scene_map))
    navigator = time_call("reachable cells", lambda: Navigator(plan, ROBOT_RADIUS_M, plan.path[0]))
    time_call("frontiers and paths", navigator.find_frontiers, warms_up=False)
    time_call("goal pose", lambda: navigator.find_goal_pose(plan.path[-1], np.ones(2), 0, plan.path[-5:]))
    if is_generated:  # a storey has steps between its rooms, and its camera flies over furniture
        return
    cells = plan.locate_cells(plan.path)
    gaps = ndimage.distance_transform_edt(~navigator.is_reachable, plan.resolution)[*cells.T]
    print(
        f"    {(plan.state[*cells.T] == FREE).mean():.1%} of the path is on free cells; a robot from its start comes "
        f"within {gaps.max():.2f} m of all of it"
    )


def main(*sources):
    for source in sources:
        scene = None
        if source.isdecimal():
            storey = Storey(int(source), width=320)
            scene = storey.scene
            scene_map = map_frames(storey[index] for index in range(0, len(storey), STOREY_FRAME_STRIDE))
        else:
            scene_map = (
                load_map(source, "cpu") if source.endswith(".safetensors") else map_frames(open_recording(source))
            )
        print(f"{source}: {len(scene_map.keyframes)} keyframes, {len(scene_map.gaussians):,} Gaussians")
        benchmark_mesh(scene_map, scene)
        benchmark_esdf(scene_map, scene)
        benchmark_floor_plan(scene_map, scene is not None)


if __name__ == "__main__":
    main(*sys.argv[1:])
