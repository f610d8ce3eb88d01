"""Figures of a triangle mesh."""

import numpy as np
from jaxtyping import Float, Float64, Int32
from scipy.spatial.transform import Rotation

from scene4d.io.mesh import Mesh
from scene4d.io.occupancy import UNLABELLED
from scene4d.report.colours import make_label_colours
from scene4d.report.page import FigureImage
from scene4d.report.plots import append_legend, draw_scale_bar, get_length_unit, make_legend
from scene4d.report.top_view import estimate_level_axes

_IMAGE_SIZE_PX = np.array([900, 600])  # the maximum width and height
_VIEW_FROM_LEVEL = Rotation.from_euler("zx", [-20, -40], degrees=True).as_matrix()  # z points at the viewer
_LIGHT_DIRECTION = np.array([-0.4, 0.45, 0.8])  # in the view's frame
_AMBIENT_LIGHT = 0.45
_CUT_HEIGHT_M = 0.3  # above the highest camera
_SAMPLE_SPACING_PX = 0.7
_PLAIN_COLOUR = (215, 210, 200)


def draw_mesh_figures(
    mesh: Mesh, world_from_cameras: Float64[np.ndarray, "n 4 4"], is_metric: bool = True
) -> dict[str, FigureImage]:
    """Return by caption an oblique orthographic view in colour, above one that shows the classes or the bare shape.

    The ceiling and the walls that face away are left out, so that the rooms are open to view.
    """
    level_from_world = estimate_level_axes(world_from_cameras)
    max_height = (world_from_cameras[:, :3, 3] @ level_from_world[2]).max() + _CUT_HEIGHT_M
    faces = mesh.faces[(mesh.vertices @ level_from_world[2] < max_height)[mesh.faces].all(1)]
    triangles = (mesh.vertices @ (_VIEW_FROM_LEVEL @ level_from_world).T)[faces]
    normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    if not (is_facing := normals[:, 2] > 0).any():
        return {}
    order = np.flatnonzero(is_facing)[triangles[is_facing, :, 2].sum(1).argsort()]  # the painter's algorithm
    faces, triangles, normals = faces[order], triangles[order], normals[order]
    planar = triangles[..., :2] * [1, -1]
    planar -= planar.min((0, 1))
    pixels_per_metre = ((_IMAGE_SIZE_PX - 1) / planar.max((0, 1))).min()
    face_indices = rasterise_triangles(planar * pixels_per_metre)
    diffuse = (normals @ _LIGHT_DIRECTION / np.linalg.norm(normals, axis=1)).clip(0, 1)[:, None]
    brightness = _AMBIENT_LIGHT + (1 - _AMBIENT_LIGHT) * diffuse

    def paint_faces(colours: np.ndarray) -> FigureImage:
        return np.vstack([colours, [255, 255, 255]]).astype(np.uint8)[face_indices]

    labels = mesh.labels[faces[:, 0]]
    label_colours = make_label_colours(mesh.names)
    shape_colours = label_colours[labels] if mesh.names else np.array(_PLAIN_COLOUR)
    views = paint_faces(mesh.colours[faces].mean(1)), paint_faces(shape_colours * brightness)
    image = draw_scale_bar(np.vstack(views), pixels_per_metre, get_length_unit(is_metric))
    if not mesh.names:
        return {"The mesh without its ceiling, in colour and shaded": image}
    legend = make_legend(labels[face_indices[face_indices >= 0]], (UNLABELLED, *mesh.names), label_colours)
    return {"The mesh without its ceiling, in colour and by class": append_legend(image, legend)}


def rasterise_triangles(triangles: Float[np.ndarray, "n 3 2"]) -> Int32[np.ndarray, "height width"]:
    """Return the index of the last triangle that covers each pixel, or -1. Corners are (column, row), from 0.

    Each triangle is sampled on one barycentric lattice, which suits the many small triangles of marching cubes.
    """
    width, height = triangles.max((0, 1)).astype(int) + 2
    face_indices = np.full(height * width, -1, np.int32)
    max_edge_px = np.linalg.norm(triangles - np.roll(triangles, 1, 1), axis=2).max()
    step_count = int(max_edge_px / _SAMPLE_SPACING_PX) + 1
    origins = triangles[:, 0].astype(np.float32)
    first_steps, second_steps = ((triangles[:, 1:] - triangles[:, :1]) / step_count).astype(np.float32).swapaxes(0, 1)
    indices = np.arange(len(triangles), dtype=np.int32)
    for first in range(step_count + 1):
        second = np.arange(step_count + 1 - first, dtype=np.float32)[:, None, None]
        columns, rows = (origins + first * first_steps + second * second_steps).astype(np.int32).reshape(-1, 2).T
        np.maximum.at(face_indices, rows * width + columns, np.tile(indices, len(second)))
    return face_indices.reshape(height, width)
