import dataclasses
from functools import cache

import numpy as np
import pytest
import torch
import trimesh
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from benchmarks.freeocc.room_surfaces import compute_shape_distances
from scene4d.datamodules.generated import raycast
from scene4d.datamodules.generated.room import CLASSES
from scene4d.freeocc.exports import mesh as mesh_module
from scene4d.freeocc.exports.mesh import build_mesh
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.geometry.alignment import Similarity
from scene4d.io.mesh import write_mesh
from scene4d.io.ply import read_vertices
from scene4d.utils.errors import UserError
from tests.support.rooms import build_mapper, compute_world_points, create_mapper, get_room_map, get_small_room
from tests.support.shapes import FLOOR, make_box, make_orbit, render_frames


@cache
def get_room_mesh():
    return build_mesh(get_room_map())


def test_mesh_is_within_1_cm_of_the_room_and_has_its_labels_and_colours():
    room = get_small_room()
    mesh = get_room_mesh()
    distances = np.abs(compute_shape_distances(room.scene, mesh.vertices[::11]))
    assert distances.min(0).mean() < 0.001
    assert (distances.min(0) < 0.01).mean() > 0.98
    assert mesh.names == CLASSES
    assert (mesh.labels[::11] == room.scene[distances.argmin(0), raycast.LABEL] + 1).mean() > 0.97

    frame = room[3]
    gaps, nearest = KDTree(mesh.vertices).query(compute_world_points(frame))
    assert (gaps < 0.02).mean() > 0.98
    assert np.median(np.abs(mesh.colours[nearest].astype(int) - frame.image[frame.depth > 0])) < 8


def test_faces_point_into_free_space():
    triangles = get_room_mesh().vertices[get_room_mesh().faces[::40]]
    normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    points = triangles.mean(1) + 0.015 * normals / np.linalg.norm(normals, axis=1, keepdims=True)
    assert (compute_shape_distances(get_small_room().scene, points).min(0) > 0).mean() > 0.99


def test_sphere_seen_from_all_sides_is_watertight_far_from_the_origin(tmp_path):
    sphere = raycast.make_shape((0, 0, 0), (0.8, 0.8, 0.8), 0, (0.5, 0.5, 0.5), kind=raycast.ELLIPSOID)
    poses = [pose for height in (-1.2, 0, 1.2) for pose in make_orbit(1.2, height, (0, 0, 0), 6)]
    scene_map = build_mapper(render_frames([sphere], poses), semantics=None, novelty=0).map
    offset = np.array([4e5, 5e6, 100])  # as in UTM coordinates
    rotation = torch.from_numpy(Rotation.random(random_state=0).as_matrix())

    write_mesh(tmp_path / "mesh.ply", build_mesh(scene_map.transform(Similarity(rotation, torch.from_numpy(offset)))))

    loaded = trimesh.load(tmp_path / "mesh.ply", process=False)
    loaded.vertices -= offset
    assert loaded.is_watertight
    assert loaded.volume == pytest.approx(4 / 3 * np.pi * 0.4**3, rel=0.01)
    assert np.abs(np.linalg.norm(loaded.vertices, axis=1) - 0.4).max() < 0.01


def test_online_mesh_follows_an_object_that_arrives_and_leaves():
    box = make_box((0, 0, 0.2), (0.4, 0.4, 0.4))
    distant_poses = make_orbit(1.0, 1.2, (30, 0, 0), 1)
    poses = make_orbit(1.0, 1.2, (0, 0, 0), 1) * 4
    stages = [([FLOOR], distant_poses + poses, False), ([FLOOR, box], poses, True), ([FLOOR], poses, False)]
    with create_mapper(semantics=None, max_depth=3.0) as mapper:
        assert len(mapper.mesh().faces) == 0
        for shapes, stage_poses, has_box in stages:
            for frame in render_frames(shapes, stage_poses):
                index = mapper.next_frame_index
                mapper.add(dataclasses.replace(frame, index=index, time=float(index)))
            online = mapper.mesh()
            expected = build_mesh(mapper.map)
            assert online.faces.shape == expected.faces.shape
            assert KDTree(expected.vertices).query(online.vertices[::7])[0].max() < 1e-4
            assert ((np.abs(online.vertices[:, 2] - 0.4) < 0.005).sum() > 300) == has_box


def test_class_names_of_any_text_stay_inside_the_header_comments(tmp_path):
    names = ("café table", "x\nend_header")
    mesh = dataclasses.replace(build_mesh(SceneMap()), names=names)
    write_mesh(tmp_path / "mesh.ply", mesh)
    assert b"comment label 1 caf%C3%A9 table\n" in (tmp_path / "mesh.ply").read_bytes()
    assert read_vertices(tmp_path / "mesh.ply").dtype.names == ("x", "y", "z", "red", "green", "blue", "label")


def test_mesh_beyond_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(mesh_module, "MAX_BLOCKS", 100)
    with pytest.raises(UserError, match="mesh_voxel_size"):
        build_mesh(get_room_map())
