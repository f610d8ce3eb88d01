import numpy as np
import pytest
import torch
from matplotlib.path import Path
from scipy import ndimage

from scene4d.datamodules.driving.nuscenes.occupancy import Occ3D
from scene4d.datamodules.generated.street import Streets
from scene4d.freeocc.exports.floor_plan import build_floor_plan
from scene4d.freeocc.exports.navigation import Navigator
from scene4d.freeocc.query import MapIndex
from scene4d.freeocc.query.answers import answer_query
from scene4d.geometry.boxes import Boxes
from scene4d.geometry.cameras import Camera
from scene4d.geometry.grids import VoxelGrid
from scene4d.io.driving import IMAGE_CLASSES
from scene4d.io.nav2 import FloorPlan
from scene4d.io.occupancy import FREE, OCCUPIED
from scene4d.report.boxes import draw_boxes_on_images
from scene4d.report.colours import GOAL_COLOUR, MATCH_COLOUR, colourise_depth, get_class_colours, make_label_colours
from scene4d.report.driving import draw_occupancy_top_views
from scene4d.report.floor_plans import draw_floor_plan_figures
from scene4d.report.maps import draw_gaussian_top_view, draw_trajectory_figures
from scene4d.report.meshes import rasterise_triangles
from scene4d.report.page import collect_figures
from scene4d.report.plots import append_depth_colour_bar, draw_labels
from scene4d.report.queries import write_query_report
from scene4d.report.submissions import draw_submission_figures
from scene4d.tracking.benchmark import BoxBenchmark
from scene4d.training.callbacks.report import plot_training_curves
from tests.support.rooms import get_room_map, get_small_room


def test_box_is_drawn_where_a_pinhole_projects_it():
    unit_cube = Boxes.empty().pad(1)
    box = unit_cube.replace(centre=torch.tensor([[10.5, -2, 0]]), yaw=torch.zeros(1), label=torch.tensor([0]))
    forward_camera = torch.tensor([[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1.0]])
    backward_camera = torch.diag(torch.tensor([-1, -1, 1, 1.0])) @ forward_camera
    camera = Camera.stack([Camera.pinhole(400, 400, 240, 120, 480, 240)] * 2)
    images = np.zeros((2, 240, 480, 3), np.uint8)

    figure = draw_boxes_on_images(images, camera, torch.stack([forward_camera, backward_camera]), box)

    rows, columns = figure.any(-1).nonzero()
    np.testing.assert_allclose([columns.min(), columns.max()], [240 + 400 * 1.5 / 11, 240 + 400 * 2.5 / 10], atol=1.6)
    np.testing.assert_allclose([rows.min(), rows.max()], [120 - 400 * 0.5 / 10, 120 + 400 * 0.5 / 10], atol=1.6)


def test_legend_has_the_colours_of_the_present_classes():
    grid = np.zeros((4, 4, 2), np.uint8)
    grid[0, 0, 0] = 3
    grid[1:, :, 0] = 255
    names = ["road", "car", "bâtiment $_$"]

    figure = draw_occupancy_top_views([grid], names, VoxelGrid((0, 0, 0), 0.5, grid.shape))

    for region in figure[:, :512], figure[:, 520:]:  # the top view, and the legend
        assert [(region == colour).all(-1).any() for colour in get_class_colours(names)] == [False, False, True]


def test_class_has_one_colour_whatever_its_index_or_spelling():
    first = make_label_colours(["chair", "harp", "traffic_cone"])
    second = make_label_colours(["Traffic cone", "lute", "Harp", "chair"], first_label=0)
    np.testing.assert_array_equal(first[[1, 2, 3]], second[[3, 2, 0]])
    for names in IMAGE_CLASSES, Occ3D.classes:
        assert len(np.unique(get_class_colours(names), axis=0)) == len(names)


def test_floor_plan_has_x_to_the_right_y_up_and_a_true_scale_bar():
    state = np.full((180, 90), FREE, np.uint8)
    state[160:, 70:] = OCCUPIED  # a square of 1 m
    plan = FloorPlan(state, (-3.0, 2.0), 0.05, np.eye(4), (0.1, 1.5), np.array([[-2.0, 3], [0, 3]]))

    (figure,) = draw_floor_plan_figures(plan).values()

    assert (figure[:100, 800:900] == 0).all()
    assert (figure[100, :900] == 255).all()
    assert tuple(figure[350, 250]) != (255, 255, 255)  # the path
    assert (figure[465, :215] == 0).all(-1).sum() == 200  # 2 m


def test_colour_bar_runs_through_the_colours_of_the_depths():
    figure = append_depth_colour_bar(np.zeros((10, 600, 3), np.uint8), 0.5, 8)

    colours = colourise_depth(torch.tensor([0.5, 2, 8]), 0.5, 8)
    near, middle, far = ((figure[20] == colour).all(-1).nonzero()[0].mean() for colour in colours)
    assert far - near > 400
    assert middle == pytest.approx((near + far) / 2, abs=2)


def test_labels_at_one_point_do_not_overlap():
    figure = draw_labels(np.zeros((200, 200, 3), np.uint8), [("chair 1", (100, 100))] * 9)
    _, box_count = ndimage.label(ndimage.binary_fill_holes(figure.any(-1)))
    assert 2 <= box_count <= 4


def test_triangles_cover_their_pixels_and_later_ones_are_on_top():
    triangles = np.random.default_rng(0).uniform(0, 40, (6, 3, 2))

    face_indices = rasterise_triangles(triangles)

    centres = np.argwhere(np.ones(face_indices.shape))[:, ::-1] + 0.5
    expected = np.full(len(centres), -1)
    for index, triangle in enumerate(triangles):
        expected[Path(triangle).contains_points(centres)] = index
    expected = expected.reshape(face_indices.shape)
    is_interior = ndimage.maximum_filter(expected, 3) == ndimage.minimum_filter(expected, 3)
    assert (face_indices == expected)[is_interior].mean() > 0.97  # a triangle's tip can be thinner than a pixel
    assert (face_indices[expected >= 0] >= 0).all()


def test_query_report_shows_the_match_and_its_goal_where_they_are(tmp_path):
    scene_map = get_room_map()
    answer = answer_query(MapIndex(scene_map), "table", Navigator(build_floor_plan(scene_map), 0.22))

    with collect_figures() as figures:
        write_query_report(tmp_path, scene_map, answer)

    top_view, _ = draw_gaussian_top_view(scene_map)
    figure = figures["'table' from above"]
    goal_position = answer.goals[0].world_from_robot[:3, 3]
    for point, colour in (answer.instances[0].points[0], MATCH_COLOUR), (goal_position, GOAL_COLOUR):
        column, row = top_view.project_points(point[None])[0]
        assert (figure[row - 2 : row + 3, column - 2 : column + 3] == colour).all(-1).any()
    assert f"{answer.goals[0].path_length:.1f} m" in (tmp_path / "report.html").read_text()
    answer.instances = answer.goals = answer.paths = []
    write_query_report(tmp_path, scene_map, answer)
    assert "was not found" in (tmp_path / "report.html").read_text()


def test_submission_is_drawn_on_images_only_where_they_exist(monkeypatch):
    source = Streets("val", val_scenes=1, frames=2)
    benchmark = BoxBenchmark(source, [(0, 0)])
    boxes = {key: keyframe.ground_truth for key, keyframe in benchmark.keyframes.items()}
    assert len(draw_submission_figures(source, benchmark, "detection", boxes)) == 2
    assert len(draw_submission_figures(source, benchmark, "tracking", boxes)) == 2

    def raise_missing_image(*_):
        raise FileNotFoundError("image.jpg")

    monkeypatch.setattr(Streets, "load", raise_missing_image)
    assert len(draw_submission_figures(source, benchmark, "detection", boxes)) == 1


def test_curves_are_drawn_only_for_recorded_values():
    history = [{"step": 1, "geo": 2.0}, {"step": 1, "depth/abs_rel": 0.3}]
    assert [len(plot_training_curves(history[:row_count])) for row_count in range(3)] == [0, 1, 2]
    poses = get_small_room().poses
    assert [len(draw_trajectory_figures(poses, reference)) for reference in ({}, poses)] == [0, 1]
