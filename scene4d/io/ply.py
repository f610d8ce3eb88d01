"""PLY files: Gaussians in the layout of 3D Gaussian Splatting, point clouds and triangle meshes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Integer, UInt8
from torch import Tensor

from scene4d.geometry.gaussians import Gaussians
from scene4d.io.files import atomic_write
from scene4d.utils.errors import UserError

SH_DC = 0.5 / math.sqrt(math.pi)  # the spherical harmonic of degree 0: colour = 0.5 + SH_DC * f_dc
_GAUSSIAN_PROPERTIES = {
    "means": ["x", "y", "z"],
    "normals": ["nx", "ny", "nz"],
    "colours": ["f_dc_0", "f_dc_1", "f_dc_2"],
    "opacities": ["opacity"],  # logit
    "scales": ["scale_0", "scale_1", "scale_2"],  # logarithms
    "rotations": ["rot_0", "rot_1", "rot_2", "rot_3"],  # wxyz
}
_OPTIONAL_PROPERTIES = {"nx", "ny", "nz", "scale_1", "scale_2"}
_DISC_THICKNESS_RATIO = 100  # a 2D Gaussian's third scale is its smaller one divided by this
_BYTE_ORDERS = {"binary_little_endian": "<", "binary_big_endian": ">", "ascii": "="}
_TYPE_NAMES = {
    "i1": "char",
    "u1": "uchar",
    "i2": "short",
    "u2": "ushort",
    "i4": "int",
    "u4": "uint",
    "f4": "float",
    "f8": "double",
}
# Readers also meet the sized names, such as float32 and uint8.
_TYPE_CODES = {name: code for code, name in _TYPE_NAMES.items()} | {
    np.dtype(code).name: code for code in (*_TYPE_NAMES, "f2", "i8", "u8")
}


@dataclass
class _Element:
    """An element as the header declares it. Each property is the words after `property`."""

    name: str
    count: int
    properties: list[list[str]] = field(default_factory=list)


def write_ply(path: Path, gaussians: Gaussians) -> None:
    """Write [n] Gaussians in the binary layout of 3D Gaussian Splatting, with constant colour and zero normals."""
    means, colours, opacities, scales, rotations = (
        tensor.detach().float().cpu()
        for tensor in (gaussians.means, gaussians.colours, gaussians.opacities, gaussians.scales, gaussians.rotations)
    )
    columns = [
        means,
        torch.zeros_like(means),
        (colours - 0.5) / SH_DC,
        opacities.logit(eps=1e-6)[:, None],
        scales.clamp(min=1e-12).log(),
        rotations,
    ]
    vertex_dtype = np.dtype([(name, "f4") for names in _GAUSSIAN_PROPERTIES.values() for name in names])
    write_vertices(path, torch.cat(columns, 1).numpy().view(vertex_dtype)[:, 0])


def write_point_cloud(path: Path, positions: Float[np.ndarray, "n 3"], colours: UInt8[np.ndarray, "n 3"]) -> None:
    """Write points with float32 `x y z` and 8-bit `red green blue`."""
    columns = [*positions.astype(np.float32, copy=False).T, *colours.T]
    write_vertices(path, pack_vertices(("x", "y", "z", "red", "green", "blue"), columns))


def pack_vertices(names: Sequence[str], columns: Sequence[np.ndarray]) -> np.ndarray:
    """Return the structured array that has each [n] column under its name."""
    vertex_dtype = np.dtype([(name, column.dtype) for name, column in zip(names, columns, strict=True)])
    return np.rec.fromarrays(columns, dtype=vertex_dtype)


def write_vertices(
    path: Path, vertices: np.ndarray, faces: Integer[np.ndarray, "m 3"] | None = None, comments: Sequence[str] = ()
) -> None:
    """Write a binary little-endian PLY file.

    Args:
        path: The file, which is replaced atomically.
        vertices: [n] structured array. Each field is a scalar, and becomes a property of the same name and type.
        faces: Vertex indices of each triangle, for a mesh.
        comments: Single lines of ASCII for the header.
    """
    type_codes = {name: vertices.dtype[name].str[1:] for name in vertices.dtype.names or ()}
    header = ["ply", "format binary_little_endian 1.0", *(f"comment {comment}" for comment in comments)]
    header.append(f"element vertex {len(vertices)}")
    header += [f"property {_TYPE_NAMES[code]} {name}" for name, code in type_codes.items()]
    elements = [np.ascontiguousarray(vertices, [(name, f"<{code}") for name, code in type_codes.items()])]
    if faces is not None:
        header += [f"element face {len(faces)}", "property list uchar int vertex_indices"]
        face_rows = np.empty(len(faces), [("count", "u1"), ("indices", "<i4", 3)])
        face_rows["count"] = 3
        face_rows["indices"] = faces
        elements.append(face_rows)
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        file.write("\n".join([*header, "end_header\n"]).encode())
        for rows in elements:
            file.write(rows.view(np.uint8).data)


def read_ply(path: Path) -> Gaussians:
    """Read Gaussians in the layout of 3D Gaussian Splatting, as float32 activated values.

    View-dependent colour is dropped. A file with one scale holds spheres, and one with two scales flat discs.
    """
    vertices = read_vertices(path)
    file_properties = set(vertices.dtype.names or ())
    all_properties = [name for names in _GAUSSIAN_PROPERTIES.values() for name in names]
    if missing := [name for name in all_properties if name not in file_properties | _OPTIONAL_PROPERTIES]:
        raise UserError(f"{path} holds no 3D Gaussians: it lacks {', '.join(missing)}.")

    def read_field(field_name: str) -> Tensor:
        columns = [vertices[name] for name in _GAUSSIAN_PROPERTIES[field_name] if name in file_properties]
        return torch.from_numpy(np.stack(columns, 1).astype("f4"))

    scales = read_field("scales").exp()
    if scales.shape[1] == 2:
        scales = torch.cat([scales, scales.amin(1, keepdim=True) / _DISC_THICKNESS_RATIO], 1)
    return Gaussians(
        means=read_field("means"),
        scales=scales.expand(-1, 3).contiguous(),
        rotations=F.normalize(read_field("rotations"), dim=1),
        opacities=read_field("opacities")[:, 0].sigmoid(),
        colours=read_field("colours") * SH_DC + 0.5,
    )


def read_vertices(path: Path) -> np.ndarray:
    """Return the vertices of an ASCII or binary PLY file as a structured array. They must be its first element."""
    try:
        with path.open("rb") as file:
            encoding, elements = _parse_header(file)
            return _read_vertex_rows(file, encoding, elements, path.stat().st_size)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise UserError(f"{path} is not a readable PLY file: {str(error).rstrip('.')}.") from error


def _parse_header(file: BinaryIO) -> tuple[str, list[_Element]]:
    """Return the format and the declared elements, and leave `file` at the first byte of the body."""
    if file.readline(8).strip() != b"ply":
        raise ValueError("it does not start with 'ply'")
    encoding = ""
    elements: list[_Element] = []
    for line in file:
        match line.decode("latin-1").split():
            case ["format", encoding, _]:
                pass
            case ["element", name, count] if count.isdecimal():
                elements.append(_Element(name, int(count)))
            case ["property", *declaration] if elements:
                elements[-1].properties.append(declaration)
            case ["end_header"]:
                break
            case [] | ["comment" | "obj_info", *_]:
                pass
            case words:  # skipping a misspelt property would shift every later column of a binary file
                raise ValueError(f"its header has the invalid line {' '.join(words)[:60]!r}")
    else:
        raise ValueError("its header has no 'end_header'")
    if encoding not in _BYTE_ORDERS:
        raise ValueError(f"its format must be one of {', '.join(_BYTE_ORDERS)}, got {encoding!r}")
    if not elements or elements[0].name != "vertex" or not elements[0].properties:
        raise ValueError("its first element must be 'vertex', with at least one property")
    return encoding, elements


def _read_vertex_rows(file: BinaryIO, encoding: str, elements: list[_Element], file_size: int) -> np.ndarray:
    """`file_size` bounds the allocation, since a damaged header may declare any count."""
    element = elements[0]
    for declaration in element.properties:
        if len(declaration) != 2 or declaration[0] not in _TYPE_CODES:
            raise ValueError(f"the vertex property {' '.join(declaration)[:60]!r} must be a scalar type and a name")
    dtype = np.dtype([(name, _BYTE_ORDERS[encoding] + _TYPE_CODES[kind]) for kind, name in element.properties])
    if not element.count:
        vertices = np.empty(0, dtype)
    elif encoding == "ascii":
        # With no later element every line is a vertex, so a count that is too small is detected as well.
        vertices = np.loadtxt(file, dtype, max_rows=min(element.count, file_size) if elements[1:] else None, ndmin=1)
    else:
        vertices = np.fromfile(file, dtype, min(element.count, file_size // dtype.itemsize))
    if len(vertices) != element.count:
        raise ValueError(f"its header declares {element.count} vertices, but it has {len(vertices)}")
    return vertices
