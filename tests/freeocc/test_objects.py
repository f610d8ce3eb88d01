import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from benchmarks.queries import locate_room_objects
from scene4d.datamodules.generated import raycast
from scene4d.datamodules.generated.room import CLASSES
from scene4d.freeocc.exports.floor_plan import build_floor_plan
from scene4d.freeocc.exports.navigation import Navigator
from scene4d.freeocc.objects.boxes import UprightBox
from scene4d.freeocc.objects.identity import assign_object_ids, inherit_objects
from scene4d.freeocc.objects.json_file import write_objects
from scene4d.freeocc.query import MapIndex
from scene4d.freeocc.query.answers import answer_query
from scene4d.freeocc.storage import load_map, save_map
from scene4d.geometry.cameras import Camera
from scene4d.io.indoor import Frame
from tests.support.rooms import build_mapper, create_mapper, get_room_map, get_small_room


@pytest.fixture(scope="module")
def index():
    return MapIndex(get_room_map().copy())


def get_positions_by_id(objects):
    return {each.id: each.box.centre for each in objects}


@given(st.integers(0, 1000), st.floats(-1.5, 1.5))
def test_box_of_two_visible_faces_has_their_yaw_in_any_world_frame(seed, yaw):
    rng = np.random.default_rng(seed)
    extent = np.array([1.2, 0.5, 0.8])
    box_points = rng.uniform(-0.5, 0.5, (600, 3))
    box_points[:400, 1] = box_points[400:, 0] = 0.5
    level_from_world = Rotation.random(random_state=seed).as_matrix()
    centre = np.array([5e5, 4e6, 10])
    points = Rotation.from_euler("z", yaw).apply(box_points * extent) @ level_from_world + centre

    box = UprightBox.fit(points, level_from_world, 0)

    assert box.yaw == pytest.approx(yaw, abs=0.02)
    np.testing.assert_allclose(box.extent, extent, atol=0.04)
    np.testing.assert_allclose(box.centre, centre, atol=0.03, rtol=0)
    assert (np.abs(box.transform_to_box(box.compute_corners())) - box.extent / 2).max() < 1e-6


def test_each_piece_of_furniture_is_one_object(index):
    objects = index.list_objects()

    for name, spheres in locate_room_objects(get_small_room()).items():
        centres = np.array([each.box.centre for each in objects if each.label == name])
        distances = np.linalg.norm(centres[:, None] - spheres[:, :3], axis=2)
        assert sorted(distances.argmin(1)) == list(range(len(spheres))), name
        assert (distances.min(0) < spheres[:, 3]).all(), name
    assert not {"wall", "floor", "ceiling"} & {each.label for each in objects}


def test_objects_file_holds_the_true_box_of_the_table(index, tmp_path):
    write_objects(tmp_path / "objects.json", index.list_objects(), metric=True)

    content = json.loads((tmp_path / "objects.json").read_text())
    (table,) = (row for row in content["objects"] if row["label"] == "table")
    scene = get_small_room().scene
    top = scene[scene[:, raycast.LABEL] == CLASSES.index("table")][0]
    np.testing.assert_allclose(table["position"], top[:3] - [0, 0, 0.345], atol=0.04)
    np.testing.assert_allclose(table["extent"], [1.3, 0.8, 0.75], atol=0.05)
    assert abs(np.sin(table["yaw"] - top[6])) < 0.02
    np.testing.assert_allclose(Rotation.from_quat(table["orientation"]).as_rotvec(), [0, 0, table["yaw"]], atol=0.01)
    assert [each.object_id for each in index.find("table")] == [table["id"]]


def test_ids_persist_while_mapping_and_through_correction_saving_and_copying(tmp_path):
    frames = list(get_small_room())
    mapper = create_mapper()
    for frame in frames[:5]:
        mapper.add(frame)
    early_objects = mapper.objects()
    for frame in frames[5:]:
        mapper.add(frame)
    mapper.finish()
    expected = get_positions_by_id(mapper.objects())
    labels = {each.id: each.label for each in mapper.objects()}
    assert len(early_objects) >= 5
    assert all(labels.get(each.id, each.label) == each.label for each in early_objects)
    assert {each.label for each in early_objects if each.id in labels} == {each.label for each in early_objects}

    unlabelled_copy = mapper.map.copy()
    unlabelled_copy.buffer.columns.object_ids[:] = 0
    inherit_objects(unlabelled_copy, mapper.map)
    assert get_positions_by_id(MapIndex(unlabelled_copy).list_objects()).keys() == expected.keys()

    save_map(tmp_path / "map.safetensors", mapper.map)
    moved_map = load_map(tmp_path)
    moved_map.move_keyframes(dict(enumerate(moved_map.world_from_cameras + 2 * np.eye(4, k=3))))
    actual = get_positions_by_id(MapIndex(moved_map).list_objects())
    assert actual.keys() == expected.keys()
    np.testing.assert_allclose(list(actual.values()), np.add(list(expected.values()), [2, 0, 0]), atol=0.05)


def test_second_visit_keeps_the_ids_of_a_map_that_was_saved_without_any():
    frames = list(get_small_room())
    saved_map = build_mapper(frames[:4]).map
    expected = {each.id: each.label for each in MapIndex(saved_map.copy()).list_objects()}

    actual = {each.id: each.label for each in build_mapper(frames[4:], scene_map=saved_map).objects()}

    kept_ids = expected.keys() & actual.keys()
    assert {expected[each] for each in kept_ids} == set(expected.values())
    assert all(actual[each] == expected[each] for each in kept_ids)


def test_id_of_an_object_that_has_gone_is_not_reused(index):
    scene_map = index.map.copy()
    object_indices = np.full(len(scene_map.gaussians), -1)
    used_ids = {each.id for each in MapIndex(scene_map).list_objects()}
    assert assign_object_ids(scene_map, object_indices) == []

    object_indices[:100] = 0

    assert used_ids.isdisjoint(assign_object_ids(scene_map, object_indices))


def map_from_above(name, regions, pixel_size):
    """Return the map of one image, in which the pixel `regions` of the class `name` are 0.5 m above the floor."""
    depth = np.full((80, 120), 2, np.float32)
    for region in regions:
        depth[region] = 1.5
    labels = np.where(depth < 2, CLASSES.index(name), CLASSES.index("floor")).astype(np.uint8)
    camera = Camera.pinhole(1.5 / pixel_size, 1.5 / pixel_size, 59.5, 39.5, 120, 80)
    frame = Frame(0, 0, np.zeros((80, 120, 3), np.uint8), camera, depth, np.diag([1.0, -1, -1, 1]), labels)
    return build_mapper([frame]).map


@pytest.mark.parametrize(
    ("name", "regions", "pixel_size", "voxel_size", "expected_x"),
    [
        (
            "chair",
            [*(np.s_[28:52, x : x + 24] for x in (20, 48, 76)), np.s_[38:41, 20:100]],
            0.02,
            0.08,
            [-0.56, 0, 0.56],
        ),
        ("table", [np.s_[5:75, 20:54], np.s_[5:75, 66:100]], 0.02, 0.08, [-0.46, 0.46]),
        ("sofa", [np.s_[20:60, 10:80], np.s_[20:60, 90:110]], 0.02, 0.08, [-0.02]),
        ("red cup", [np.s_[25:55, 37:57], np.s_[25:55, 63:83]], 0.005, 0.005, [-0.065, 0.065]),
    ],
    ids=["touching row", "two with a gap", "one in two pieces", "two small ones in fine voxels"],
)
def test_instances_follow_the_size_of_their_kind(name, regions, pixel_size, voxel_size, expected_x):
    instances = MapIndex(map_from_above(name, regions, pixel_size), voxel_size).find(name)

    np.testing.assert_allclose(sorted(each.position[0] for each in instances), expected_x, atol=0.05)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("couch", ["sofa"]),
        ("somewhere to sit", ["chair", "chair", "sofa"]),
        ("something to drink from on the table", ["red cup", "yellow cup"]),
        ("something to cut with", []),
        ("green plant", ["plant"]),
        ("red plant", []),
        ("cup on the sofa", []),
        ("cup under the table", []),
        ("table on the red cup", []),
        ("table under the red cup", ["table"]),
        ("chair on the table", []),
        ("sofa on the floor", ["sofa"]),
        ("cup on the floor", []),
        ("cabinet under the tv", ["cabinet"]),
        ("television on the cabinet near the plant", ["television"]),
        ("picture on the wall", ["picture"]),
        ("picture on the sofa", []),
        ("picture above the sofa", ["picture"]),
        ("seat near the table", ["chair", "chair"]),
        ("sofa near the sofa", []),
    ],
)
def test_closed_set_answers_functions_colours_and_relations(index, text, expected):
    assert sorted(instance.label for instance in index.find(text)) == expected


def test_goal_and_its_path_are_clear_of_the_true_furniture(index):
    radius = 0.2
    answer = answer_query(index, "chair", Navigator(build_floor_plan(index.map), radius))

    room = get_small_room()
    floor_height = room.scene[0, 2] + room.scene[0, 5]
    obstacles = room.scene[2:][room.scene[2:, 2] - room.scene[2:, 5] < floor_height + 1.5]
    assert len(answer.instances) == 2
    for instance, path, row in zip(answer.instances, answer.paths, answer.content["instances"], strict=True):
        world_from_robot = np.array(row["goal"]["world_from_robot"])
        offset = (instance.upright_box.centre - world_from_robot[:3, 3])[:2]
        assert world_from_robot[:2, 0] @ offset > 0.99 * np.linalg.norm(offset)
        np.testing.assert_allclose(path[-1], [*world_from_robot[:2, 3], floor_height], atol=0.02)
        for shape in obstacles:
            local_path = Rotation.from_euler("z", -shape[6]).apply(path - shape[:3])[:, :2]
            assert np.linalg.norm((np.abs(local_path) - shape[3:5]).clip(0), axis=1).min() > radius - 0.02
