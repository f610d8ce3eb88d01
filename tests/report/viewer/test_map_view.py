import dataclasses
import json
from contextlib import closing

import numpy as np
import pytest
from scipy.spatial import KDTree

from scene4d.cli import main
from scene4d.datamodules.generated.room import CLASSES
from scene4d.freeocc.query import MapIndex
from scene4d.freeocc.semantics.language import Language
from scene4d.freeocc.storage import save_map
from scene4d.report.colours import GOAL_COLOUR
from scene4d.report.viewer import live
from scene4d.report.viewer.canvas import downsample_points
from scene4d.report.viewer.labels import Label, Viewpoint, select_readable_labels
from tests.support.rooms import create_mapper, get_room_map, get_small_room

MARKUP = "<img src=x> **b** {1}"


def compute_drawn_fraction(image):
    return (image.min(-1) < 235).mean()


def compute_magenta_fraction(image):
    red, green, blue = image.transpose(2, 0, 1)
    return ((red > green + 120) & (blue > green + 120)).mean()


def make_plane(side_count, spacing):
    return np.pad(np.indices((side_count, side_count)).reshape(2, -1).T * spacing, ((0, 0), (0, 1)))


def test_search_highlights_what_query_finds_and_text_is_escaped(tmp_path, start_viewer, open_tab, capsys):
    names = [MARKUP if name == "floor" else name for name in CLASSES]
    run_directory = tmp_path / "<i>run"
    save_map(run_directory / "map.safetensors", dataclasses.replace(get_room_map(), language=Language.closed(names)))
    main(["query", f"map={run_directory}", "text=table", "format=json", f"out={tmp_path}/query"])
    instance = json.loads(capsys.readouterr().out)["instances"][0]
    position = ", ".join(f"{value:.2f}" for value in instance["position"])

    tab = open_tab(start_viewer(run_directory, "budget=4000").url)
    assert compute_magenta_fraction(tab.wait_for_screenshot(lambda image: compute_drawn_fraction(image) > 0.2)) == 0
    tab.wait_for_text("<i>run")
    tab.enter_search_text("table")
    tab.wait_for_text(f"1. at {position}; score {instance['score']:.2f}")
    tab.wait_for_screenshot(lambda image: compute_magenta_fraction(image) > 0.005)

    tab.toggle_checkboxes("Gaussians", "Objects")
    tab.enter_search_text("<b>tables</b>")
    tab.wait_for_text("Unknown class '<b>tables</b>'")
    # Only the trajectory and the scale bar are left.
    tab.wait_for_screenshot(
        lambda image: not compute_magenta_fraction(image) and 0 < compute_drawn_fraction(image) < 0.05
    )
    tab.toggle_checkboxes("Mesh")
    tab.wait_for_screenshot(lambda image: compute_drawn_fraction(image) > 0.15)
    tab.toggle_checkboxes("Mesh")
    tab.wait_for_screenshot(lambda image: compute_drawn_fraction(image) < 0.05)
    tab.toggle_checkboxes("Voxels")
    tab.wait_for_text(f"■ {MARKUP}")  # the legend
    tab.wait_for_screenshot(lambda image: compute_drawn_fraction(image) > 0.2)
    assert tab.page.locator("img[src=x], p b").count() == 0


def test_match_under_the_ceiling_is_visible_with_its_goal(tmp_path, start_viewer, open_tab):
    save_map(tmp_path / "map.safetensors", get_room_map())
    viewer = start_viewer(tmp_path, "budget=1000", "text=table")
    viewer._cut_slider.value = viewer._cut_slider.max
    viewer.request_redraw().result()

    tab = open_tab(viewer.url)

    def has_goal_colour(image):
        return (np.abs(image - GOAL_COLOUR).max(-1) < 45).sum() > 10

    tab.wait_for_screenshot(
        lambda image: compute_drawn_fraction(image) > 0.2 and compute_magenta_fraction(image) and has_goal_colour(image)
    )
    tab.wait_until(lambda: viewer.server.scene.get_handle_by_name("/world/Labels/label 0") is not None)
    assert viewer.server.scene.get_handle_by_name("/world/Labels/label 0").text == "match 1"


def test_boxes_of_the_objects_and_the_mesh_are_within_the_budget(tmp_path, start_viewer):
    save_map(tmp_path / "map.safetensors", get_room_map())
    viewer = start_viewer(tmp_path, "budget=5000")
    viewer._cut_slider.value = viewer._cut_slider.max
    viewer.request_redraw().result()

    edges = viewer.server.scene.get_handle_by_name("/world/Objects/line_segments 0").points
    expected_centres = [item.box.centre for item in MapIndex(get_room_map()).list_objects(verify=False)]
    np.testing.assert_allclose(edges.reshape(-1, 24, 3).mean(1) + viewer.snapshot.origin, expected_centres, atol=0.01)
    assert 1000 < len(viewer.snapshot.build_mesh(5000).faces) <= 5000


def test_labels_that_would_overlap_or_are_out_of_view_are_left_out():
    # The focal length is 100 pixels, so 0.1 m at a depth of 1 m is 10 pixels.
    viewpoint = Viewpoint(np.eye(4), np.pi / 2, (400, 200))
    positions = {"low": (0.2, 0.1, 1), "high": (0, 0, 1), "below": (0, 0.3, 1), "behind": (1, 0, -1), "out": (9, 0, 1)}
    labels = [Label(text, np.array(position), float(text == "high")) for text, position in positions.items()]

    assert [label.text for label in select_readable_labels(labels, np.eye(4), viewpoint)] == ["high", "below"]
    zoomed = viewpoint._replace(vertical_fov=0.7)
    assert [label.text for label in select_readable_labels(labels, np.eye(4), zoomed)] == ["low", "high", "below"]
    assert select_readable_labels([], np.eye(4), viewpoint) == []


def test_typed_negative_cut_height_is_applied(tmp_path, start_viewer, open_tab):
    save_map(tmp_path / "map.safetensors", get_room_map())
    viewer = start_viewer(tmp_path, "budget=1000")
    tab = open_tab(viewer.url)
    field = tab.page.locator("input.mantine-NumberInput-input:visible")

    def get_max_height():
        centres = viewer.server.scene.get_handle_by_name("/world/Gaussians/gaussian_splats 0").centers
        return viewer.snapshot.compute_heights(centres + viewer.snapshot.origin).max()

    for text in "-0.5", "0.1", "-1":
        field.select_text()
        field.press_sequentially(text, delay=100)

        assert field.input_value() == text
        tab.wait_until(lambda height=float(text): height - 0.1 < get_max_height() < height + 1e-3)
        assert viewer._cut_slider.value == float(text)


def test_page_follows_a_growing_map(open_tab, monkeypatch):
    monkeypatch.setattr(live, "_LIVE_BUDGET", 4000)
    monkeypatch.setattr(live, "_IDLE_RATIO", 0)
    monkeypatch.setattr(live, "_MIN_UPDATE_INTERVAL_S", 0)
    mapper = create_mapper()
    first_frame, *later_frames = get_small_room()

    with closing(live.LiveView(0, mapper)) as live_view:
        viewer = live_view.viewer
        mapper.add(first_frame)
        live_view.update()
        assert viewer.snapshot is None  # no page is open, so nothing is copied

        tab = open_tab(viewer.url)
        tab.wait_for_text("Waiting for the first keyframe")
        tab.wait_until(lambda: live_view.update() or viewer.snapshot is not None)
        tab.wait_for_text("Mapping: 1 keyframes")
        first_image = tab.wait_for_screenshot(lambda image: compute_drawn_fraction(image) > 0.01)
        first_map = viewer.snapshot.map
        first_gaussian_count = len(first_map.gaussians)

        for frame in later_frames:
            mapper.add(frame)
        live_view.update()
        tab.wait_for_text(f"Mapping: {len(mapper.map.keyframes)} keyframes, {len(mapper.map.gaussians):,} Gaussians")
        tab.wait_for_screenshot(lambda image: compute_drawn_fraction(image) > 1.5 * compute_drawn_fraction(first_image))
        tab.enter_search_text("table")
        tab.wait_for_screenshot(lambda image: compute_magenta_fraction(image) > 0.001)

    assert (len(first_map.keyframes), len(first_map.gaussians)) == (1, first_gaussian_count)


def test_georeferenced_map_is_sent_near_the_origin_and_within_the_budget(tmp_path, start_viewer):
    scene_map = get_room_map()
    offset = np.zeros((4, 4))
    offset[:3, 3] = 5e5, 4e6, 0
    keyframes = [
        dataclasses.replace(keyframe, world_from_camera=keyframe.world_from_camera + offset)
        for keyframe in scene_map.keyframes
    ]
    save_map(tmp_path / "other name.safetensors", dataclasses.replace(scene_map, keyframes=keyframes))

    scene = start_viewer(tmp_path / "other name.safetensors", "budget=5000").server.scene

    centres = scene.get_handle_by_name("/world/Gaussians/gaussian_splats 0").centers
    assert 2500 < len(centres) <= 5000
    assert np.abs(centres).max() < 8


def test_downsampled_voxels_tile_their_surface(tmp_path, start_viewer):
    save_map(tmp_path / "map.safetensors", get_room_map())
    viewer = start_viewer(tmp_path, "budget=1000")
    floor = make_plane(50, 0.1)
    colours = np.zeros(floor.shape, np.uint8)

    viewer.canvas.update_layer("floor", True, 0, lambda: viewer.canvas.add_voxels(floor, colours, 0.1))

    cubes = viewer.server.scene.get_handle_by_name("/world/floor/batched_meshes_simple 0")
    side = np.ptp(cubes.vertices)
    tree = KDTree(cubes.batched_positions)
    assert tree.n <= 250
    assert tree.query(floor, p=np.inf)[0].max() <= side / 2 + 1e-5
    np.testing.assert_allclose(tree.query(tree.data, 2)[0][:, 1], side, rtol=1e-4)


@pytest.mark.parametrize("budget", [300, 5000, 40_000])
def test_downsampling_leaves_no_hole(budget):
    points = make_plane(200, 0.02)

    kept_indices, voxel_size = downsample_points(points, 0.02, budget)

    assert budget / 2 < len(kept_indices) <= budget
    assert KDTree(points[kept_indices]).query(points)[0].max() < 1.5 * voxel_size
