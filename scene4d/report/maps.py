"""Figures of a FreeOcc map."""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np
import torch
from jaxtyping import Float64, UInt8

from scene4d.freeocc.evaluation import PosesByFrame
from scene4d.freeocc.exports.mesh import build_mesh
from scene4d.freeocc.mapping.keyframes import MapKeyframe
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.objects.map_object import MapObject
from scene4d.geometry.alignment import fit_umeyama
from scene4d.geometry.se3 import transform_points
from scene4d.io.occupancy import FREE, OCCUPIED, UNKNOWN, UNLABELLED, Occupancy
from scene4d.kernels import render_gaussians
from scene4d.report.colours import STATE_COLOURS, colourise_depth, get_class_colours, make_label_colours
from scene4d.report.meshes import draw_mesh_figures
from scene4d.report.page import FigureImage, TableRows
from scene4d.report.plots import (
    append_depth_colour_bar,
    append_legend,
    draw_labels,
    draw_line_plot,
    get_length_unit,
    make_legend,
    tile_images,
)
from scene4d.report.top_view import STATE_LEGEND, TRAJECTORY_LEGEND, TopView, compute_voxel_centres, estimate_level_axes
from scene4d.utils.devices import Device

_TILE_WIDTH_PX = 300
_TILE_HEIGHT_PX = 225
TILES_PER_ROW = 4
_MIN_SLICE_VOXEL_SIZE_M = 0.04
_MESH_VOXEL_SIZE_PX = 4  # in the top view, which bounds the cost of the mesh
_MAX_LABELLED_OBJECTS = 40
_FADE_ALPHA = 0.5
_DEPTH_QUANTILES = (0.02, 0.98)


def draw_map_figures(
    scene_map: SceneMap, occupancy: Occupancy, device: Device, objects: Sequence[MapObject] = ()
) -> dict[str, FigureImage]:
    """Return figures by caption: the map, its `objects` and its voxels from above, its mesh, and a few keyframes."""
    top_view, gaussian_image = draw_gaussian_top_view(scene_map)
    image = draw_labels(top_view.draw_trajectory(gaussian_image), top_view.make_trajectory_labels())
    caption = "The map from above, cut at the height of the cameras"
    figures = {caption: append_legend(top_view.append_scale_bar(image), [TRAJECTORY_LEGEND])}
    figures |= draw_object_figures(top_view, gaussian_image, objects)
    mesh_voxel_size = max(_MESH_VOXEL_SIZE_PX / top_view.pixels_per_metre, 2 * scene_map.spacing)
    mesh = build_mesh(scene_map, mesh_voxel_size, occupancy.names or None)
    figures |= draw_mesh_figures(mesh, scene_map.world_from_cameras, scene_map.metric)
    figures["Free space, in a slice half way up to the cameras"] = _draw_occupancy_slice(top_view, occupancy)
    if occupancy.names:
        figures["Labelled voxels from above"] = _draw_label_top_view(top_view, occupancy)
    rows = "image, depth (black: none), the map rendered into it" + ", the voxels' classes" * bool(occupancy.names)
    figures[f"Keyframes. From the top: {rows}"] = _draw_keyframes(scene_map, occupancy, device)
    return figures


def make_object_tables(objects: Sequence[MapObject], is_metric: bool) -> dict[str, TableRows]:
    """Return by heading the table of `objects`, sorted by label; nothing if there are none."""
    unit = get_length_unit(is_metric)
    rows = [("Label", "Id", "Score", f"Position ({unit})", f"Length x width x height ({unit})")]
    for item in sorted(objects, key=lambda item: (item.label, item.id)):
        geometry = format_vector(item.box.centre), format_vector(item.box.extent, " x ")
        rows.append((item.label, str(item.id), f"{item.score:.2f}", *geometry))
    return {"Objects": rows} if objects else {}


def draw_occupancy_comparison(
    world_from_cameras: Float64[np.ndarray, "n 4 4"], predicted: Occupancy, ground_truth: Occupancy
) -> FigureImage:
    """Draw `predicted` (left) and `ground_truth` (right), which share a grid and class names, from above."""
    is_occupied = (ground_truth.state == OCCUPIED) | (predicted.state == OCCUPIED)
    top_view = TopView(world_from_cameras, compute_voxel_centres(ground_truth, is_occupied))
    images = [_draw_label_top_view(top_view, occupancy) for occupancy in (predicted, ground_truth)]
    height = max(map(len, images))
    padded = [np.pad(image, ((0, height - len(image)), (0, 0), (0, 0)), constant_values=255) for image in images]
    return np.hstack(padded)


def draw_trajectory_figures(
    estimated: PosesByFrame, reference: PosesByFrame, is_metric: bool = True
) -> dict[str, FigureImage]:
    """Return the aligned trajectories and their error by caption, or nothing if they share under three frames."""
    frame_indices = sorted(estimated.keys() & reference.keys())
    if len(frame_indices) < 3:
        return {}
    reference_poses = np.array([reference[index] for index in frame_indices])
    reference_positions = reference_poses[:, :3, 3]
    estimated_positions = torch.from_numpy(np.array([estimated[index][:3, 3] for index in frame_indices]))
    alignment = fit_umeyama(estimated_positions, torch.from_numpy(reference_positions), with_scale=not is_metric)
    aligned_positions = alignment.transform_points(estimated_positions).numpy()

    planar_axes = estimate_level_axes(reference_poses)[:2]
    paths = {"estimated": aligned_positions, "reference": reference_positions}
    lines = {name: planar_axes @ (positions - reference_positions[0]).T for name, positions in paths.items()}
    errors_cm = 100 * np.linalg.norm(aligned_positions - reference_positions, axis=1)
    path_plot = draw_line_plot(lines, "x (m)", "y (m)", equal=True)
    error_plot = draw_line_plot({"position error": np.stack([frame_indices, errors_cm])}, "frame", "error (cm)")
    return {"The trajectory from above, aligned with the reference, and its error": np.hstack([path_plot, error_plot])}


@torch.no_grad()
def render_keyframe(scene_map: SceneMap, keyframe_index: int, device: Device) -> FigureImage:
    """Render the map's Gaussians into the camera of one keyframe."""
    keyframe = scene_map.keyframes[keyframe_index]
    # Gaussians are float32, so they are taken relative to the camera's position.
    position = keyframe.world_from_camera[:3, 3]
    gaussians = scene_map.get_world_gaussians(position, scene_map.frustum_boxes[keyframe_index]).to(device)
    camera_from_world = np.eye(4)
    camera_from_world[:3, :3] = keyframe.world_from_camera[:3, :3].T
    fields = gaussians.means, gaussians.rotations, gaussians.scales, gaussians.opacities, gaussians.colours
    colour = render_gaussians(*fields, keyframe.camera, torch.from_numpy(camera_from_world)[None]).colour[0]
    return (colour.clamp(0, 1) * 255).round().byte().cpu().numpy()


def draw_gaussian_top_view(scene_map: SceneMap) -> tuple[TopView, FigureImage]:
    """Return the projection that fits the map, and the image of its Gaussians below the cameras."""
    points = scene_map.gaussians.compute_centres(scene_map.world_from_cameras)
    colours = (scene_map.gaussians.colours * 255).byte().numpy()
    top_view = TopView(scene_map.world_from_cameras, points, scene_map.metric)
    is_drawn = top_view.is_below_cameras(points)
    return top_view, top_view.draw_points(points[is_drawn], colours[is_drawn], scene_map.spacing)


def fade_image(image: FigureImage) -> FigureImage:
    """Blend `image` with white, as a background for what is drawn over it."""
    return (image * (1 - _FADE_ALPHA) + 255 * _FADE_ALPHA).astype(np.uint8)


def format_vector(values: Iterable[float], separator: str = ", ") -> str:
    """Return coordinates or sizes to the centimetre."""
    return separator.join(f"{value:.2f}" for value in values)


def draw_object_figures(
    top_view: TopView, background: FigureImage, objects: Sequence[MapObject]
) -> dict[str, FigureImage]:
    """Return by caption the footprints of `objects`, over the result of `draw_gaussian_top_view`."""
    if not objects:
        return {}
    image = fade_image(background)
    objects = sorted(objects, key=lambda item: -item.box.extent.prod())
    colours = get_class_colours([item.label for item in objects]).tolist()
    for item, colour in zip(objects, colours, strict=True):
        top_view.draw_footprint(image, item.box.compute_corners(), colour)
    pixels = top_view.project_points(np.array([item.box.centre for item in objects]))
    labels = [(f"{item.label} {item.id}", pixel) for item, pixel in zip(objects, pixels, strict=True)]
    image = top_view.append_scale_bar(draw_labels(image, labels[:_MAX_LABELLED_OBJECTS], colours))
    return {"Objects from above; the larger ones have their label and id": image}


def _draw_keyframes(scene_map: SceneMap, occupancy: Occupancy, device: Device) -> FigureImage:
    is_complete = np.array([not keyframe.is_partial for keyframe in scene_map.keyframes])
    candidate_indices = np.flatnonzero(is_complete | ~is_complete.any())
    positions = np.linspace(0, len(candidate_indices) - 1, TILES_PER_ROW + 2)[1:-1]
    keyframe_indices = candidate_indices[np.unique(positions.round().astype(int))]
    keyframes = [scene_map.keyframes[index] for index in keyframe_indices]
    depths = np.concatenate([keyframe.depth.ravel() for keyframe in keyframes])
    near, far = np.quantile(depths[depths > 0] if depths.any() else [1.0], _DEPTH_QUANTILES) * [0.9, 1.1]
    images = [keyframe.decode_image() for keyframe in keyframes]
    images += [colourise_depth(torch.from_numpy(keyframe.depth), near, far) for keyframe in keyframes]
    images += [render_keyframe(scene_map, index, device) for index in keyframe_indices]
    legend = []
    if occupancy.names:
        colours = make_label_colours(occupancy.names)
        overlays, labels = zip(*(_overlay_voxel_labels(each, occupancy, colours) for each in keyframes), strict=True)
        images += overlays
        legend = make_legend(np.concatenate(labels), (UNLABELLED, *occupancy.names), colours)
    mosaic = tile_images([fit_to_tile(image) for image in images], len(keyframes))
    return append_legend(append_depth_colour_bar(mosaic, near, far, get_length_unit(scene_map.metric)), legend)


def _draw_occupancy_slice(top_view: TopView, occupancy: Occupancy) -> FigureImage:
    stride = max(round(_MIN_SLICE_VOXEL_SIZE_M / occupancy.grid.voxel_size), 1)
    voxel_size = occupancy.grid.voxel_size * stride
    free_points = compute_voxel_centres(occupancy, occupancy.state == FREE, stride)
    occupied_points = compute_voxel_centres(occupancy, occupancy.state == OCCUPIED, stride)
    floor_height = top_view.max_camera_height
    if len(occupied_points):
        floor_height = np.quantile(top_view.compute_heights(occupied_points), 0.05)
    slice_height = (np.median(top_view.compute_heights(top_view.camera_positions)) + floor_height) / 2
    image = np.full((*top_view.image_size[::-1], 3), STATE_COLOURS[UNKNOWN], np.uint8)
    for points, state in (free_points, FREE), (occupied_points, OCCUPIED):
        is_in_slice = np.abs(top_view.compute_heights(points) - slice_height) < voxel_size
        image = top_view.draw_points(points[is_in_slice], np.array(STATE_COLOURS[state]), voxel_size, image)
    return append_legend(top_view.append_scale_bar(image), STATE_LEGEND)


def _draw_label_top_view(top_view: TopView, occupancy: Occupancy) -> FigureImage:
    colours = make_label_colours(occupancy.names)
    is_occupied = occupancy.state == OCCUPIED
    points = compute_voxel_centres(occupancy, is_occupied)
    is_drawn = top_view.is_below_cameras(points)
    labels = occupancy.label[is_occupied][is_drawn]
    image = top_view.draw_points(points[is_drawn], colours[labels], occupancy.grid.voxel_size)
    return append_legend(top_view.append_scale_bar(image), make_legend(labels, (UNLABELLED, *occupancy.names), colours))


def _overlay_voxel_labels(
    keyframe: MapKeyframe, occupancy: Occupancy, colours: UInt8[np.ndarray, "labels 3"]
) -> tuple[FigureImage, np.ndarray]:
    """Return the keyframe's image tinted by class, and the labels of its pixels that have depth."""
    grid = occupancy.grid
    camera_points, pixel_indices = keyframe.unproject()
    voxel_coordinates = (transform_points(keyframe.world_from_camera, camera_points) - grid.origin) / grid.voxel_size
    voxel_indices = voxel_coordinates.astype(int).clip(0, np.subtract(grid.shape, 1))
    labels = occupancy.label[tuple(voxel_indices.T)]
    image = keyframe.decode_image(keyframe.camera) // 5
    image.reshape(-1, 3)[pixel_indices] += colours[labels] // 5 * 4
    return image, labels


def fit_to_tile(image: FigureImage) -> FigureImage:
    """Resize and pad to one size, since a continued map may hold keyframes of several cameras."""
    scale = min(_TILE_WIDTH_PX / image.shape[1], _TILE_HEIGHT_PX / image.shape[0])
    width = max(int(image.shape[1] * scale), 1)
    height = max(int(image.shape[0] * scale), 1)
    tile = np.full((_TILE_HEIGHT_PX, _TILE_WIDTH_PX, 3), 255, np.uint8)
    tile[:height, :width] = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
    return tile
