"""`mesh.ply`: a triangle mesh with a colour and a label at each vertex."""

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import numpy as np
from jaxtyping import Float64, Int32, UInt8, UInt16

from scene4d.io.occupancy import UNLABELLED
from scene4d.io.ply import pack_vertices, write_vertices

FILE_NAME = "mesh.ply"
VERSION = 1
_MAX_FLOAT32_COORDINATE = 1000.0  # metres; up to here, float32 resolves 0.06 mm


@dataclass
class Mesh:
    """Triangles whose vertices are in anticlockwise order when seen from free space."""

    vertices: Float64[np.ndarray, "vertices 3"]  # in the map's world frame
    faces: Int32[np.ndarray, "faces 3"]  # indices into `vertices`
    colours: UInt8[np.ndarray, "vertices 3"]  # RGB
    labels: UInt16[np.ndarray, " vertices"]  # class index + 1; 0 if the vertex has no class
    names: tuple[str, ...]  # the classes


def write_mesh(path: Path, mesh: Mesh) -> None:
    """Write a binary PLY file whose vertices have `x y z`, `red green blue` and `label`.

    The header names each label in a line `comment label INDEX NAME`, with NAME percent-encoded to ASCII.
    """
    is_georeferenced = np.abs(mesh.vertices).max(initial=0) > _MAX_FLOAT32_COORDINATE
    positions = mesh.vertices.astype(np.float64 if is_georeferenced else np.float32)

    columns = [*positions.T, *mesh.colours.T, mesh.labels.astype(np.int32)]
    vertices = pack_vertices(("x", "y", "z", "red", "green", "blue", "label"), columns)
    comments = [f"label {label} {quote(name, safe=' ')}" for label, name in enumerate((UNLABELLED, *mesh.names))]
    write_vertices(path, vertices, mesh.faces, [f"scene4d mesh version {VERSION}", *comments])
