"""The 3D scene, as layers that are sent to the browser only while they are visible and only when they change."""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
import torch
from jaxtyping import Float, Int32, Int64, UInt8

from scene4d.geometry.cameras import Camera
from scene4d.geometry.gaussians import Gaussians, compute_covariance
from scene4d.geometry.se3 import transform_points
from scene4d.geometry.se3_torch import rotation_to_quaternion
from scene4d.geometry.voxel_hash import compute_voxel_keys
from scene4d.report.boxes import BOX_EDGES
from scene4d.report.colours import Colour
from scene4d.report.page import FigureImage
from scene4d.report.viewer.labels import Label, Viewpoint, select_readable_labels
from scene4d.utils.errors import import_extra

if TYPE_CHECKING:
    from viser import ViserServer

DEFAULT_BUDGET = 1_000_000  # Gaussians or points in a layer
UNIT_CUBE = np.array(list(itertools.product((-0.5, 0.5), repeat=3)), np.float32)  # as `Boxes.compute_corners`
_CUBE_QUADS = np.array([(0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3)])
_CUBE_TRIANGLES = _CUBE_QUADS[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)
_GAUSSIANS_PER_VOXEL = 4  # the cost of a cube, in the budget
_CANDIDATES_PER_POINT = 6
_MAX_IMAGE_WIDTH_PX = 320
_MAX_POLYLINE_POINTS = 20_000
_LABEL_LAYER = "Labels"


def downsample_points(
    points: Float[np.ndarray, "n 3"], spacing: float, budget: int
) -> tuple[Int64[np.ndarray, " k"], float]:
    """Keep at most `budget` of the surface `points`, which lie `spacing` apart, by voxel-grid downsampling.

    Returns:
        The indices of the kept points, one per voxel, and the voxel size. One voxel is centred on `points[0]`.
    """
    candidate_indices = np.arange(len(points))
    if len(points) > _CANDIDATES_PER_POINT * budget:  # bounds the work; a voxel still has several candidates
        rng = np.random.default_rng(0)
        candidate_indices = np.sort(rng.choice(len(points), _CANDIDATES_PER_POINT * budget, replace=False))
    kept_indices = candidate_indices
    point_count = len(points)
    voxel_size = spacing
    while point_count > budget:
        voxel_size *= 1.05 * (point_count / budget) ** 0.5  # on a surface, the count falls with the square of the size
        keys = compute_voxel_keys(points[candidate_indices] - points[0] + voxel_size / 2, voxel_size)
        kept_indices = candidate_indices[np.sort(np.unique(keys, return_index=True)[1])]
        point_count = len(kept_indices)
    return kept_indices, voxel_size


class Canvas:
    """viser's scene tree. The `add_*` methods take world coordinates, and are called from within `update_layer`."""

    def __init__(self, server: "ViserServer", budget: int) -> None:
        self.scene = server.scene
        self.initial_camera = server.initial_camera
        self.budget = budget
        self.scene.configure_default_lights(enabled=False, cast_shadow=False)  # they desaturate the class colours
        self.scene.configure_environment_map(None)
        self.scene.add_light_ambient("/ambient", intensity=1.2)
        self.scene.add_light_directional("/sun", intensity=2.0, position=(-0.4, -0.2, 1))
        self._world_node = self.scene.add_frame("/world", show_axes=False)
        self._layer_nodes: dict[str, Any] = {}
        self._cache_keys: dict[str, object] = {}
        self._child_nodes: dict[str, dict[str, Any]] = {}  # by layer and path
        self._labels: dict[str, list[Label]] = {}  # by layer
        self._view_from_world = np.eye(4)
        self._current_layer = ""
        self._current_nodes: dict[str, Any] = {}
        self._node_counts: Counter[str] = Counter()

    def set_world_pose(self, view_from_world: Float[np.ndarray, "4 4"]) -> None:
        """Position the world in the view's frame, which has z up."""
        self._view_from_world = view_from_world
        _set_pose(self._world_node, view_from_world)

    def set_initial_camera(
        self, position: tuple[float, float, float], target: tuple[float, float, float] = (0, 0, 0)
    ) -> None:
        """Set the viewpoint of a new page and of `Reset View`, in the view's frame."""
        distance = float(np.linalg.norm(position))
        self.initial_camera.position = position
        self.initial_camera.look_at = target
        self.initial_camera.fov = np.radians(50)
        self.initial_camera.near = distance / 500
        self.initial_camera.far = distance * 100

    def update_layer(self, name: str, is_visible: bool, cache_key: object, draw: Callable[[], None]) -> None:
        """Call `draw` if the layer is visible and `cache_key`, which covers all inputs of `draw`, has changed."""
        if name not in self._layer_nodes:
            self._layer_nodes[name] = self.scene.add_frame(f"/world/{name}", show_axes=False)
            self._child_nodes[name] = {}
        if is_visible:
            if self._cache_keys.pop(name, None) != cache_key:
                self._redraw_layer(name, draw)
            self._cache_keys[name] = cache_key
        self._layer_nodes[name].visible = is_visible

    def update_labels(self, viewpoint: Viewpoint | None) -> None:
        """Show those labels of the visible layers that can be read from `viewpoint`; none if no page is open."""
        labels = [label for name, items in self._labels.items() if self._layer_nodes[name].visible for label in items]
        labels = select_readable_labels(labels, self._view_from_world, viewpoint) if viewpoint else []

        def draw() -> None:
            for label in labels:
                self._reuse_node("label", {"anchor": "bottom-center"}, text=label.text, position=label.position)

        self.update_layer(_LABEL_LAYER, True, [(label.text, *label.position) for label in labels], draw)

    def add_mesh(
        self, vertices: Float[np.ndarray, "n 3"], faces: Int32[np.ndarray, "m 3"], colours: UInt8[np.ndarray, "n 3"]
    ) -> None:
        """Add triangles with a colour at each vertex. They are visible from the side where they are anticlockwise."""
        if len(faces):
            trimesh = import_extra("trimesh", "view")
            mesh = trimesh.Trimesh(vertices, faces, vertex_colors=_convert_to_linear_rgb(colours), process=False)
            self._add_node("mesh_trimesh", mesh=mesh, cast_shadow=False, receive_shadow=False)

    def add_gaussians(self, gaussians: Gaussians) -> None:
        """Add Gaussians [n] on the CPU."""
        if len(gaussians):
            self._add_node(
                "gaussian_splats",
                centers=gaussians.means.numpy(),
                covariances=compute_covariance(gaussians.scales, gaussians.rotations).numpy(),
                rgbs=gaussians.colours.clamp(0, 1).numpy(),
                opacities=gaussians.opacities[:, None].numpy(),
            )

    def add_points(self, points: Float[np.ndarray, "n 3"], colours: UInt8[np.ndarray, "n 3"], size: float) -> None:
        """Add a point cloud of squares with a side of `size` metres."""
        if len(points):
            self._add_node(
                "point_cloud", points=points, colors=colours, point_size=size, precision="float32", point_shading="flat"
            )

    def add_voxels(
        self,
        centres: Float[np.ndarray, "n 3"],
        colours: UInt8[np.ndarray, "n 3"],
        voxel_size: float,
        world_from_grid: Float[np.ndarray, "4 4"] | None = None,
    ) -> float:
        """Add cubes at `centres` in the grid's frame, and return the voxel size at which they fit the budget."""
        if not len(centres):
            return voxel_size
        kept_indices, drawn_size = downsample_points(centres, voxel_size, self.budget // _GAUSSIANS_PER_VOXEL)
        positions = centres[kept_indices]
        if drawn_size > voxel_size:  # at the centres of their voxels, the larger cubes tile the surface
            positions = centres[0] + np.floor((positions - centres[0]) / drawn_size + 0.5) * drawn_size
        world_from_grid = np.eye(4) if world_from_grid is None else world_from_grid
        self._add_node(
            "batched_meshes_simple",
            vertices=UNIT_CUBE * np.float32(drawn_size),
            faces=_CUBE_TRIANGLES,
            batched_wxyzs=np.tile(_get_quaternion(world_from_grid).astype(np.float32), (len(positions), 1)),
            batched_positions=transform_points(world_from_grid, positions).astype(np.float32),
            batched_colors=_convert_to_linear_rgb(colours[kept_indices]),
            lod="off",
            flat_shading=True,
            cast_shadow=False,
            receive_shadow=False,
        )
        return drawn_size

    def add_lines(
        self, endpoints: Float[np.ndarray, "n 2 3"], colours: Colour | UInt8[np.ndarray, "n 3"], width_px: int
    ) -> None:
        """Add line segments."""
        if len(endpoints):
            endpoint_colours = np.broadcast_to(_convert_to_linear_rgb(colours)[..., None, :], endpoints.shape).copy()
            self._add_node(
                "line_segments", points=endpoints, colors=endpoint_colours, thickness=width_px, thickness_units="screen"
            )

    def add_polyline(self, points: Float[np.ndarray, "n 3"], colour: Colour) -> None:
        """Add a line through `points`, or through an even sample of very many."""
        points = points[:: len(points) // _MAX_POLYLINE_POINTS + 1]
        self.add_lines(np.stack([points[:-1], points[1:]], 1), colour, 3)

    def add_boxes(self, corners: Float[np.ndarray, "n 8 3"], colours: Colour | UInt8[np.ndarray, "n 3"]) -> None:
        """Add wireframes. `corners` are in the order of `UNIT_CUBE`."""
        edge_colours = np.broadcast_to(np.asarray(colours, np.uint8), (len(corners), 3)).repeat(len(BOX_EDGES), 0)
        self.add_lines(corners[:, BOX_EDGES].reshape(-1, 2, 3), edge_colours, 2)

    def add_frustum(
        self, world_from_camera: Float[np.ndarray, "4 4"], camera: Camera, image: FigureImage | None, size: float
    ) -> None:
        """Add one camera, as a pinhole of about `size` metres, with its image."""
        fov = float(2 * np.arctan(camera.height / 2 / float(camera.intrinsics[1])))
        aspect = camera.width / camera.height
        if image is not None and (scale := _MAX_IMAGE_WIDTH_PX / image.shape[1]) < 1:
            image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        style = {"format": "jpeg", "thickness": 1.5, "thickness_units": "screen"}
        node = self._reuse_node("camera_frustum", style, fov=fov, aspect=aspect, scale=size, image=image)
        _set_pose(node, world_from_camera)

    def add_label(self, text: str, position: Float[np.ndarray, "3"], priority: float = 0.0) -> None:
        """Add text above `position`. `update_labels` shows it unless one of higher `priority` would overlap it."""
        self._labels[self._current_layer].append(Label(text, position, priority))

    def _redraw_layer(self, name: str, draw: Callable[[], None]) -> None:
        self._current_layer = name
        self._current_nodes = {}
        self._labels[name] = []
        self._node_counts.clear()
        try:
            draw()
        finally:
            for path, node in self._child_nodes[name].items():
                if path not in self._current_nodes:
                    node.remove()
            self._child_nodes[name] = self._current_nodes

    def _allocate_path(self, node_type: str) -> str:
        self._node_counts[node_type] += 1
        return f"/world/{self._current_layer}/{node_type} {self._node_counts[node_type] - 1}"

    def _add_node(self, node_type: str, **properties: Any) -> None:
        """Add a node without a pose. It replaces the previous one of its path in place, which does not flicker."""
        path = self._allocate_path(node_type)
        self._current_nodes[path] = getattr(self.scene, f"add_{node_type}")(path, **properties)

    def _reuse_node(self, node_type: str, style: dict[str, Any], **properties: Any) -> Any:
        """Update the previous node of this path, or add one. Every node with a pose must be drawn this way.

        The client ignores a node's pose from the time it is added again until it is mounted. A page that gets a new
        timestamp in every frame would never apply it.
        """
        path = self._allocate_path(node_type)
        node = self._child_nodes[self._current_layer].get(path)
        if node is None:
            node = getattr(self.scene, f"add_{node_type}")(path, **style, **properties)
        else:
            for name, value in properties.items():
                setattr(node, name, value)
        self._current_nodes[path] = node
        return node


def _convert_to_linear_rgb(colours: Colour | np.ndarray) -> np.ndarray:
    """Undo the gamma: the client interprets the colours of meshes and lines as linear light."""
    return (255 * (np.asarray(colours) / 255) ** 2.2).round().astype(np.uint8)


def _get_quaternion(pose: np.ndarray) -> np.ndarray:
    return rotation_to_quaternion(torch.from_numpy(pose[:3, :3].copy())).numpy()


def _set_pose(node: Any, parent_from_node: np.ndarray) -> None:
    node.wxyz = _get_quaternion(parent_from_node)
    node.position = parent_from_node[:3, 3]
