"""Lossless compression of NumPy arrays: a byte shuffle, as in HDF5 and Blosc, and then Zstandard."""

from typing import NamedTuple

import numpy as np
import zstandard
from jaxtyping import UInt8


class ArrayLayout(NamedTuple):
    """What `decompress_array` needs to know besides the bytes."""

    dtype: str  # NumPy's, such as "<f4"
    shape: tuple[int, ...]
    is_image: bool  # 2D integers, which are stored as differences along each row; otherwise a table with short rows


def compress_array(array: np.ndarray, is_image: bool = False) -> tuple[UInt8[np.ndarray, " bytes"], ArrayLayout]:
    """Return one Zstandard frame of a non-empty `array`, and its layout. The GIL is released meanwhile."""
    layout = ArrayLayout(array.dtype.str, array.shape, is_image)
    if is_image:
        array = np.diff(array, axis=1, prepend=np.zeros_like(array[:, :1]))
    byte_planes = np.ascontiguousarray(array).view(np.uint8).reshape(_count_rows(layout), -1).T
    frame = zstandard.ZstdCompressor(1, write_checksum=True).compress(np.ascontiguousarray(byte_planes).data)
    return np.frombuffer(frame, np.uint8), layout


def decompress_array(frame: UInt8[np.ndarray, " bytes"], layout: ArrayLayout) -> np.ndarray:
    """Invert `compress_array`. Raises `ValueError` if `frame` is damaged or does not fit `layout`."""
    try:
        byte_planes = np.frombuffer(zstandard.decompress(frame.data), np.uint8).reshape(-1, _count_rows(layout))
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from error
    array = byte_planes.T.copy().view(layout.dtype).reshape(layout.shape)
    return array.cumsum(1, dtype=array.dtype) if layout.is_image else array


def _count_rows(layout: ArrayLayout) -> int:
    return layout.shape[0] * layout.shape[1] if layout.is_image else layout.shape[0]
