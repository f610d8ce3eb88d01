"""The viewer of a FreeOcc map."""

import time
from collections import Counter
from concurrent.futures import Future

import numpy as np
import torch

from scene4d.freeocc.query import COARSE_VOXEL_SIZE, MapIndex
from scene4d.freeocc.query.answers import Answer, answer_query
from scene4d.io.occupancy import OCCUPIED, UNLABELLED
from scene4d.report.colours import GOAL_COLOUR, MATCH_COLOUR, TRAJECTORY_COLOUR, get_class_colours, make_label_colours
from scene4d.report.maps import format_vector
from scene4d.report.plots import get_length_unit, make_legend, round_down_length
from scene4d.report.queries import MAX_DRAWN_GOALS, make_robot_outline
from scene4d.report.top_view import TRAJECTORY_LEGEND, compute_voxel_centres
from scene4d.report.viewer.base import Viewer
from scene4d.report.viewer.canvas import DEFAULT_BUDGET, downsample_points
from scene4d.report.viewer.map_snapshot import MapSnapshot
from scene4d.utils.errors import UserError

_DEFAULT_CUT_HEIGHT_M = 0.3  # above the highest camera, so that the ceiling does not hide the room
_FADE_ALPHA = 0.55  # of the white that is blended into everything but the matches
_MAX_LISTED_INSTANCES = 12
_SEARCH_DEBOUNCE_S = 0.3
_BOUNDS_SAMPLE_COUNT = 20_000
_MIN_LIVE_VIEW_EXTENT_M = 12.0
_MIN_MATCH_FRACTION = 0.008  # of the map's extent: the smallest side of a match's cubes
_PIN_FRACTION = 0.08  # likewise: the height of the pin on a match
_SCALE_BAR_FRACTION = 0.25  # likewise: the longest scale bar
_MAX_LISTED_CLASSES = 12
_FRUSTUM_SIZE_M = 0.25


class MapViewer(Viewer):
    """Shows `snapshot`. `voxel_size`, `min_score`, the initial `text` and `robot_radius` are those of the search."""

    def __init__(
        self,
        title: str,
        port: int | None = None,
        budget: int = DEFAULT_BUDGET,
        voxel_size: float = COARSE_VOXEL_SIZE,
        min_score: float = 0.5,
        text: str = "",
        robot_radius: float = 0.22,
    ) -> None:
        super().__init__(title, port, budget)
        self.voxel_size = voxel_size
        self.min_score = min_score
        self.robot_radius = robot_radius
        self._map_extent = 1.0
        self._scale_bar = np.zeros((2, 3))  # its end points
        self.snapshot: MapSnapshot | None = None
        self._drawn_snapshot: MapSnapshot | None = None
        self._map_index: MapIndex | None = None
        self._search_text = text
        self._search_count = 0
        self._has_matches = False
        self._search_input = self.bind_control(self.gui.add_text("Find", text, hint="Any text, such as: red chair"))
        self.add_layer_checkbox("Gaussians", True)
        self.add_layer_checkbox("Mesh", False)
        self._class_checkbox = self.bind_control(self.gui.add_checkbox("Mesh by class", False, visible=False))
        self.add_layer_checkbox("Voxels", False)
        self.add_layer_checkbox("Objects", True)
        self.add_layer_checkbox("Trajectory", True)
        hint = "Hides what is more than this above the highest camera, such as the ceiling"
        slider = self.gui.add_slider("Ceiling cut (m)", -2.0, 2.0, 0.1, _DEFAULT_CUT_HEIGHT_M, hint=hint)
        self._cut_slider = self.bind_control(slider)
        self.set_status("map", ["Waiting for the first keyframe."])
        self.set_status("Matches", [])  # fixes its position in the panel
        self.publish_status()

    def show_snapshot(self, snapshot: MapSnapshot) -> Future[None] | None:
        """Replace the map on show, and return the future of its drawing."""
        self.snapshot = snapshot
        return self.request_redraw()

    def draw(self) -> None:
        """Search if the text has changed, and draw the visible layers."""
        if (snapshot := self.snapshot) is None:
            return
        if snapshot is not self._drawn_snapshot:
            self._fit_view(snapshot)
            self._drawn_snapshot = snapshot
            self._map_index = None
        text = self._wait_for_search_text()
        self.update_layer("Matches", (snapshot, self._search_count), lambda: self._draw_matches(snapshot, text))
        fade_alpha = _FADE_ALPHA if self._has_matches else 0.0
        arguments = snapshot, self._cut_slider.value, fade_alpha
        self.update_layer("Trajectory", snapshot, lambda: self._draw_trajectory(snapshot))
        self.update_layer("Scale", snapshot, lambda: self._draw_scale_bar(snapshot))
        self.update_layer("Gaussians", arguments, lambda: self._draw_gaussians(*arguments))
        self.update_layer("Voxels", arguments, lambda: self._draw_voxels(*arguments))
        self._class_checkbox.visible = self.is_layer_visible("Mesh") and snapshot.map.language is not None
        mesh_arguments = *arguments, self._class_checkbox.value
        self.update_layer("Mesh", mesh_arguments, lambda: self._draw_mesh(*mesh_arguments))
        self.update_layer("Objects", arguments, lambda: self._draw_objects(*arguments))
        self.canvas.update_labels(self.viewpoint)

    def _wait_for_search_text(self) -> str:
        """Return the search text once it has not changed for `_SEARCH_DEBOUNCE_S`."""
        while self._search_text != self._search_input.value:
            self._search_text = self._search_input.value
            self._search_count += 1
            self.set_status("Matches", ["Searching…"])
            self.publish_status()
            time.sleep(_SEARCH_DEBOUNCE_S)
        return self._search_text.strip()

    def _fit_view(self, snapshot: MapSnapshot) -> None:
        """Level and centre the map, bring all of it into view, and extend the slider to its height."""
        scene_map = snapshot.map
        centres = snapshot.gaussian_centres
        sampled_centres = centres[:: len(centres) // _BOUNDS_SAMPLE_COUNT + 1]
        points = np.concatenate([sampled_centres, scene_map.world_from_cameras[:, :3, 3]])
        level_points = (points - snapshot.origin) @ snapshot.level_from_world.T
        minimum, maximum = np.quantile(level_points, [0.002, 0.998], axis=0)
        view_from_world = np.eye(4)
        view_from_world[:3, :3] = snapshot.level_from_world
        view_from_world[:3, 3] = -(minimum + maximum) / 2
        self.canvas.set_world_pose(view_from_world)
        extent = max(float(np.linalg.norm(maximum - minimum)), _MIN_LIVE_VIEW_EXTENT_M if snapshot.is_live else 1.0)
        self.canvas.set_initial_camera((0.0, -0.5 * extent, 0.8 * extent))
        self._map_extent = extent
        bar_length = round_down_length(_SCALE_BAR_FRACTION * extent)
        bar_centre = [(minimum[0] + maximum[0]) / 2, minimum[1] - 0.03 * extent, minimum[2]]
        self._scale_bar = (bar_centre + np.outer([-0.5, 0.5], [bar_length, 0, 0])) @ snapshot.level_from_world

        heights = snapshot.compute_heights(points)
        self._cut_slider.min = min(np.floor(heights.min()), self._cut_slider.min)
        self._cut_slider.max = max(np.ceil(heights.max() + 0.2), self._cut_slider.max)
        prefix = "Mapping: " if snapshot.is_live else ""
        lines = [f"{prefix}{len(scene_map.keyframes):,} keyframes, {len(scene_map.gaussians):,} Gaussians."]
        if not scene_map.metric:
            lines.append("The scale is arbitrary.")
        self.set_status("map", lines)

    def _draw_scale_bar(self, snapshot: MapSnapshot) -> None:
        self.canvas.add_polyline(self._scale_bar, (0, 0, 0))
        length = np.linalg.norm(self._scale_bar[1] - self._scale_bar[0])
        self.canvas.add_label(f"{length:g} {get_length_unit(snapshot.map.metric)}", self._scale_bar.mean(0))

    def _draw_trajectory(self, snapshot: MapSnapshot) -> None:
        self.set_status("Trajectory", [], [TRAJECTORY_LEGEND])
        self.canvas.add_polyline(snapshot.camera_positions - snapshot.origin, TRAJECTORY_COLOUR)
        keyframe = snapshot.map.keyframes[-1]
        world_from_camera = snapshot.map.world_from_cameras[-1].copy()
        world_from_camera[:3, 3] -= snapshot.origin
        self.canvas.add_frustum(world_from_camera, keyframe.camera, keyframe.decode_image(), _FRUSTUM_SIZE_M)

    def _draw_gaussians(self, snapshot: MapSnapshot, cut_height: float, fade_alpha: float) -> None:
        scene_map = snapshot.map
        indices = (snapshot.compute_heights(snapshot.gaussian_centres) <= cut_height).nonzero()[0]
        kept, spacing = downsample_points(snapshot.gaussian_centres[indices], scene_map.spacing, self.canvas.budget)
        world_from_cameras = scene_map.world_from_cameras.copy()
        world_from_cameras[:, :3, 3] -= snapshot.origin
        anchored_gaussians = scene_map.gaussians.take(torch.from_numpy(indices[kept]))
        gaussians = anchored_gaussians.transform_from_anchors(world_from_cameras)
        colours = gaussians.colours * (1 - fade_alpha) + fade_alpha
        self.canvas.add_gaussians(gaussians.replace(scales=gaussians.scales.clamp(min=spacing / 2), colours=colours))
        is_downsampled = len(kept) < len(indices)
        self.set_status("Gaussians", [f"Downsampled to {len(kept):,} larger Gaussians."] if is_downsampled else [])

    def _draw_voxels(self, snapshot: MapSnapshot, cut_height: float, fade_alpha: float) -> None:
        occupancy = snapshot.occupancy
        voxel_size = occupancy.grid.voxel_size
        is_occupied = occupancy.state == OCCUPIED
        centres = compute_voxel_centres(occupancy, is_occupied)
        is_drawn = snapshot.compute_heights(centres) <= cut_height
        labels = occupancy.label[is_occupied][is_drawn]
        colours = _fade_colours(make_label_colours(occupancy.names), fade_alpha)
        drawn_size = self.canvas.add_voxels(centres[is_drawn] - snapshot.origin, colours[labels], voxel_size)
        suffix = f", drawn at {drawn_size:.2g}" if drawn_size > voxel_size else ""
        legend = make_legend(labels, (UNLABELLED, *occupancy.names), colours)
        self.set_status(
            "Voxels",
            [f"{len(centres):,} voxels of {voxel_size:g} {get_length_unit(snapshot.map.metric)}{suffix}."],
            legend,
        )

    def _draw_mesh(self, snapshot: MapSnapshot, cut_height: float, fade_alpha: float, is_by_class: bool) -> None:
        mesh = snapshot.build_mesh(self.canvas.budget)
        faces = mesh.faces[(snapshot.compute_heights(mesh.vertices) <= cut_height)[mesh.faces].all(1)]
        colours = mesh.colours
        legend = []
        if is_by_class and mesh.names:
            label_colours = make_label_colours(mesh.names)
            colours = label_colours[mesh.labels]
            legend = make_legend(mesh.labels[faces[:, 0]], (UNLABELLED, *mesh.names), label_colours)
        self.canvas.add_mesh(mesh.vertices - snapshot.origin, faces, _fade_colours(colours, fade_alpha))
        self.set_status("Mesh", [f"Mesh: {len(faces):,} triangles."], legend)

    def _draw_objects(self, snapshot: MapSnapshot, cut_height: float, fade_alpha: float) -> None:
        if snapshot.map.language is None:
            self.set_status("Objects", ["No objects: this map has no semantics."])
            return
        all_objects = self._get_map_index(snapshot).list_objects(verify=False)
        objects = [item for item in all_objects if snapshot.compute_heights(item.points).min() <= cut_height]
        corners = np.reshape([item.box.compute_corners() for item in objects], (-1, 8, 3)) - snapshot.origin
        self.canvas.add_boxes(corners, _fade_colours(get_class_colours([item.label for item in objects]), fade_alpha))
        for item, top_centre in zip(objects, corners[:, 1::2].mean(1), strict=True):
            text = item.label if snapshot.is_live else f"{item.label} {item.id}"  # a copy's new ids are provisional
            if not self._has_matches:
                self.canvas.add_label(text, top_centre, priority=-1 / (1 + item.box.extent.prod()))
        counts = Counter(item.label for item in objects).most_common(_MAX_LISTED_CLASSES)
        legend = [(f"{name} ({count})", tuple(get_class_colours([name])[0].tolist())) for name, count in counts]
        self.set_status("Objects", [f"{len(objects)} of {len(all_objects)} objects are below the cut."], legend)

    def _draw_matches(self, snapshot: MapSnapshot, text: str) -> None:
        """The page draws this layer over the others; see `CLIENT_PATCHES`."""
        self._has_matches = False
        self.set_status("Matches", [])
        if not text:
            return
        map_index = self._get_map_index(snapshot)
        try:
            navigator = snapshot.build_navigator(self.robot_radius)
            goal_lines = []
        except UserError as error:
            navigator = None
            goal_lines = [f"There are no goal poses. {error}"]
        answer = answer_query(map_index, text, navigator, self.min_score)
        if not (instances := answer.instances):
            self.set_status("Matches", [f"'{text}' was not found in this map."])
            return
        self._has_matches = True
        points = np.concatenate([instance.points for instance in instances])
        colours = np.full(points.shape, MATCH_COLOUR, np.uint8)
        cube_size = max(instances[0].voxel_size, _MIN_MATCH_FRACTION * self._map_extent)
        self.canvas.add_voxels(points - snapshot.origin, colours, cube_size)
        corners = np.array([instance.upright_box.compute_corners() for instance in instances]) - snapshot.origin
        self.canvas.add_boxes(corners, MATCH_COLOUR)
        # A pin keeps the label from covering a small match.
        top_centres = corners[:_MAX_LISTED_INSTANCES, 1::2].mean(1)
        pin_heads = top_centres + snapshot.level_from_world[2] * _PIN_FRACTION * self._map_extent
        self.canvas.add_lines(np.stack([top_centres, pin_heads], 1), MATCH_COLOUR, 3)

        lines = [f"'{text}': {len(instances)} {'instance' if len(instances) == 1 else 'instances'}"]
        for rank, (instance, goal, pin_head) in enumerate(zip(instances, answer.goals, pin_heads, strict=False), 1):
            self.canvas.add_label(f"match {rank}", pin_head, priority=1 + 1 / rank)
            lines.append(f"{rank}. at {format_vector(instance.position)}; score {instance.score:.2f}")
            if navigator is not None:
                lines[-1] += "; out of reach" if goal is None else f"; path {goal.path_length:.1f}\N{NO-BREAK SPACE}m"
        self._draw_goals(snapshot, answer)
        legend = [("match", MATCH_COLOUR), *[("goal pose and path", GOAL_COLOUR)] * any(answer.goals)]
        self.set_status("Matches", lines + goal_lines, legend)

    def _draw_goals(self, snapshot: MapSnapshot, answer: Answer) -> None:
        """Draw the robot's outline at the first few goals, and the path to the first."""
        for rank, goal in enumerate(answer.goals[:MAX_DRAWN_GOALS], 1):
            if goal is not None:
                outline = make_robot_outline(goal.world_from_robot, self.robot_radius) - snapshot.origin
                self.canvas.add_polyline(outline, GOAL_COLOUR)
                self.canvas.add_label(f"goal {rank}", outline[0], priority=1 / rank)
        if (path := answer.paths[0]) is not None:
            self.canvas.add_polyline(path - snapshot.origin, GOAL_COLOUR)

    def _get_map_index(self, snapshot: MapSnapshot) -> MapIndex:
        if self._map_index is None:
            self._map_index = MapIndex(snapshot.map, self.voxel_size)
        return self._map_index


def _fade_colours(colours: np.ndarray, alpha: float) -> np.ndarray:
    return (colours * (1 - alpha) + 255 * alpha).astype(np.uint8)
