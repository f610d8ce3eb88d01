import struct

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from scene4d.geometry.gaussians import Gaussians
from scene4d.io.ply import read_ply, read_vertices, write_ply, write_point_cloud, write_vertices
from scene4d.utils.errors import UserError

SPHERE_PROPERTIES = "x y z f_dc_0 f_dc_1 f_dc_2 opacity scale_0 rot_0 rot_1 rot_2 rot_3"
ASCII_POINTS = (
    "ply\nformat ascii 1.0\nelement vertex 2\nproperty float32 x\nproperty uint8 red\nend_header\n1.5 2\n3 4\n"
)


def make_random_gaussians(count):
    values = torch.rand(count, 14, generator=torch.Generator().manual_seed(count)) * 0.98 + 0.01
    means, scales, rotations, opacities, colours = values.split([3, 3, 4, 1, 3], 1)
    return Gaussians(
        means=means, scales=scales, rotations=F.normalize(rotations, dim=1), opacities=opacities[:, 0], colours=colours
    )


@given(st.integers(0, 40))
def test_gaussians_round_trip(tmp_path_factory, count):
    path = tmp_path_factory.mktemp("ply") / "a.ply"
    gaussians = make_random_gaussians(count)
    write_ply(path, gaussians)
    torch.testing.assert_close(vars(read_ply(path)), vars(gaussians))


@given(st.floats(0, 0.999))
def test_file_truncated_anywhere_is_refused(tmp_path_factory, fraction):
    path = tmp_path_factory.mktemp("ply") / "a.ply"
    write_ply(path, make_random_gaussians(9))
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(UserError, match="not a readable PLY"):
        read_ply(path)


@pytest.mark.parametrize("encoding", ["ascii", "binary_big_endian"])
def test_spheres_are_read_in_other_encodings(tmp_path, encoding):
    row = np.array([1, 2, 3, 0, 1, -1, 0, -2, 2, 0, 0, 0], ">f8")
    lines = ["ply", f"format {encoding} 1.0", "comment é", "element vertex 1"]
    lines += [f"property double {name}" for name in SPHERE_PROPERTIES.split()] + ["end_header", ""]
    body = " ".join(map(str, row)).encode() if encoding == "ascii" else row.tobytes()
    (tmp_path / "a.ply").write_bytes("\r\n".join(lines).encode() + body)

    gaussians = read_ply(tmp_path / "a.ply")

    np.testing.assert_allclose(gaussians.scales, np.exp([[-2, -2, -2]]), rtol=1e-6)
    np.testing.assert_allclose(gaussians.colours, [[0.5, 0.78209479, 0.21790521]], rtol=1e-6)
    assert gaussians.opacities.item() == 0.5
    assert gaussians.rotations.tolist() == [[1, 0, 0, 0]]


def test_point_cloud_has_vertices_but_no_gaussians(tmp_path):
    (tmp_path / "a.ply").write_text(ASCII_POINTS)
    assert read_vertices(tmp_path / "a.ply").tolist() == [(1.5, 2), (3, 4)]
    with pytest.raises(UserError, match="lacks y, z"):
        read_ply(tmp_path / "a.ply")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("vertex 2", "vertex 1", "declares 1 vertices, but it has 2"),
        ("vertex 2", "vertex 3", "declares 3 vertices, but it has 2"),
        ("property uint8", "proprety uint8", "invalid line 'proprety uint8 red'"),
        ("uint8 red", "list uchar int red", "must be a scalar type and a name"),
        ("1.5", "1,5", "could not convert string '1,5'"),
    ],
)
def test_inconsistent_file_is_refused_with_the_cause(tmp_path, old, new, message):
    (tmp_path / "a.ply").write_text(ASCII_POINTS.replace(old, new))
    with pytest.raises(UserError, match=message):
        read_vertices(tmp_path / "a.ply")


def test_point_cloud_and_mesh_have_the_standard_bytes(tmp_path):
    start = b"ply\nformat binary_little_endian 1.0\nelement vertex 1\nproperty float x\n"
    write_point_cloud(tmp_path / "points.ply", np.array([[1.0, 2, 3]]), np.array([[4, 5, 6]], np.uint8))
    write_vertices(tmp_path / "mesh.ply", np.array([(1.0,)], [("x", ">f4")]), np.array([[0, 0, 0]]))

    point_properties = (
        b"property float y\nproperty float z\nproperty uchar red\nproperty uchar green\nproperty uchar blue\n"
    )
    expected_points = start + point_properties + b"end_header\n" + struct.pack("<3f3B", 1, 2, 3, 4, 5, 6)
    assert (tmp_path / "points.ply").read_bytes() == expected_points
    face_element = b"element face 1\nproperty list uchar int vertex_indices\n"
    expected_mesh = start + face_element + b"end_header\n" + struct.pack("<fB3i", 1, 3, 0, 0, 0)
    assert (tmp_path / "mesh.ply").read_bytes() == expected_mesh


def test_real_3dgs_file_is_read(real_data):
    path = real_data / "indoor/formats/gaussians_3dgs.ply"
    raw_rows = np.frombuffer(path.read_bytes().split(b"end_header\n")[1], "<f4", 6200).reshape(100, 62)
    gaussians = read_ply(path)
    np.testing.assert_array_equal(gaussians.means, raw_rows[:, :3])
    np.testing.assert_allclose(gaussians.scales, np.exp(raw_rows[:, 55:58]), rtol=1e-6)
