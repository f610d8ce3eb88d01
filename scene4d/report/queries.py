"""The report of a query: its matches, their goal poses and the paths to them."""

from pathlib import Path

import cv2
import numpy as np

from scene4d.freeocc.mapping.keyframes import MapKeyframe
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.query.answers import Answer
from scene4d.freeocc.query.instances import Instance
from scene4d.report.colours import GOAL_COLOUR, MATCH_COLOUR
from scene4d.report.maps import TILES_PER_ROW, draw_gaussian_top_view, fade_image, fit_to_tile, format_vector
from scene4d.report.page import FigureImage, TableRows, write_report
from scene4d.report.plots import append_legend, draw_labels, get_length_unit, tile_images
from scene4d.report.top_view import TRAJECTORY_LEGEND

MAX_DRAWN_GOALS = 3
_MAX_DRAWN_INSTANCES = 8
_VISIBILITY_SAMPLE_COUNT = 200
_RING_RADIUS_PX = 14  # around a match that is smaller
_PROTOCOL_KEYS = ("text", "unit", "voxel_size", "robot_radius")


def write_query_report(output_directory: Path, scene_map: SceneMap, answer: Answer) -> None:
    """Write `report.html`."""
    text = answer.content["text"]
    metrics: dict[str, float] = {"query/instances": len(answer.instances)}
    problems = []
    tables = {}
    if answer.instances:
        metrics["query/score_1"] = answer.instances[0].score
        tables["Matches"] = _make_match_table(answer, get_length_unit(scene_map.metric))
        if answer.goals[0] is not None:
            metrics["query/path_length_m"] = answer.goals[0].path_length
        elif answer.content["robot_radius"] is not None:
            problems.append(f"A robot with a radius of {answer.content['robot_radius']:g} m cannot reach match 1.")
    else:
        problems.append(f"'{text}' was not found in this map.")
    protocol = {key: answer.content[key] for key in _PROTOCOL_KEYS}
    figures = draw_answer_figures(scene_map, answer)
    write_report(output_directory, f"Query: {text}", metrics, protocol, figures, problems, tables)


def draw_answer_figures(scene_map: SceneMap, answer: Answer) -> dict[str, FigureImage]:
    """Return figures by caption: the matches and their goals from above, and each match in a keyframe."""
    top_view, image = draw_gaussian_top_view(scene_map)
    image = top_view.draw_trajectory(fade_image(image) if answer.instances else image)
    for instance in answer.instances:
        image = top_view.draw_points(instance.points, np.array(MATCH_COLOUR), instance.voxel_size, image)
        box = instance.upright_box
        top_view.draw_footprint(image, box.compute_corners(), MATCH_COLOUR)
        if box.extent[0] * top_view.pixels_per_metre < 2 * _RING_RADIUS_PX:
            centre = top_view.project_points(box.centre[None])[0].tolist()
            cv2.circle(image, centre, _RING_RADIUS_PX, MATCH_COLOUR, 2, cv2.LINE_AA)

    instances = answer.instances[:_MAX_DRAWN_INSTANCES]
    labels = [
        (str(rank), top_view.locate_label(each.points, _RING_RADIUS_PX)) for rank, each in enumerate(instances, 1)
    ]
    legend = [TRAJECTORY_LEGEND, *[("match", MATCH_COLOUR)] * bool(instances)]
    for rank, goal in enumerate(answer.goals[:MAX_DRAWN_GOALS], 1):
        if goal is not None:
            outline = make_robot_outline(goal.world_from_robot, answer.content["robot_radius"])
            top_view.draw_polyline(image, outline, GOAL_COLOUR, 2)
            labels.append((f"goal {rank}", top_view.locate_label(outline)))
    if any(answer.goals[:MAX_DRAWN_GOALS]):
        legend.append(("goal pose", GOAL_COLOUR))
    if instances and (path := answer.paths[0]) is not None:
        top_view.draw_polyline(image, path, GOAL_COLOUR, 2)
        labels.append(("robot", top_view.project_points(path[:1])[0]))
        legend[-1] = ("goal poses, path to 1", GOAL_COLOUR)
    image = top_view.append_scale_bar(draw_labels(image, labels))
    figures = {f"'{answer.content['text']}' from above": append_legend(image, legend)}
    tiles = [
        draw_labels(fit_to_tile(_highlight_in_best_keyframe(scene_map, instance)), [(f"match {rank}", (0, 0))])
        for rank, instance in enumerate(instances, 1)
    ]
    if tiles:
        figures["Each match, in the keyframe that shows most of it"] = tile_images(tiles, TILES_PER_ROW)
    return figures


def make_robot_outline(world_from_robot: np.ndarray, radius: float) -> np.ndarray:
    """Return the [n, 3] world points of a line from a round robot's centre along its heading, and then around it."""
    angles = np.linspace(0, 2 * np.pi, 33)
    planar_points = np.vstack([[0, 0], radius * np.column_stack([np.cos(angles), np.sin(angles)])])
    return planar_points @ world_from_robot[:3, :2].T + world_from_robot[:3, 3]


def _make_match_table(answer: Answer, unit: str) -> TableRows:
    header = "Match", "Object", "Score", f"Position ({unit})", f"Size ({unit})", "Goal in the Nav2 map", "Path"
    rows = [header]
    for rank, (instance, goal) in enumerate(zip(answer.instances, answer.goals, strict=True), 1):
        name = "" if instance.object_id is None else f"{instance.label} {instance.object_id}"
        geometry = format_vector(instance.position), format_vector(instance.upright_box.extent, " x ")
        goal_cells = "none", ""
        if goal is not None:
            goal_cells = f"{format_vector(goal.position)} m, {np.degrees(goal.yaw):.0f}°", f"{goal.path_length:.1f} m"
        rows.append((str(rank), name, f"{instance.score:.2f}", *geometry, *goal_cells))
    return rows


def _highlight_in_best_keyframe(scene_map: SceneMap, instance: Instance) -> FigureImage:
    world_from_points = np.eye(4)
    world_from_points[:3, 3] = instance.position
    points = (instance.points - instance.position).astype(np.float32)
    sampled_points = points[:: len(points) // _VISIBILITY_SAMPLE_COUNT + 1].copy()

    def compute_view_score(keyframe: MapKeyframe) -> float:
        """Prefer keyframes that see many of the points, from close by."""
        depths, pixel_indices = keyframe.find_visible_pixels(sampled_points, world_from_points)
        visible_depths = depths[pixel_indices >= 0]
        return float(len(visible_depths) * (1 / visible_depths.clip(min=1)).sum())

    keyframe = max(scene_map.keyframes, key=compute_view_score)
    depths, pixel_indices = keyframe.find_visible_pixels(points, world_from_points)
    is_visible = pixel_indices >= 0
    image = keyframe.decode_image(keyframe.camera)
    overlay = image.copy()
    for depth, pixel_index in zip(depths[is_visible], pixel_indices[is_visible], strict=True):
        row, column = divmod(int(pixel_index), keyframe.camera.width)
        radius = round(0.6 * instance.voxel_size * keyframe.intrinsics[0] / depth)
        cv2.circle(overlay, (column, row), radius, MATCH_COLOUR, -1)
    return cv2.addWeighted(image, 0.6, overlay, 0.4, 0)
