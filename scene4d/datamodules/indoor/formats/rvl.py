"""Run-length variable-length (RVL) depth compression (Wilson, 2017), as compressed_depth_image_transport frames it."""

import numpy as np
from jaxtyping import UInt16

from scene4d.datamodules.indoor.manifest import MAX_IMAGE_SIDE
from scene4d.utils.errors import UserError
from scene4d.utils.jit import jit

_HEADER_BYTES = 8  # the width and the height


def decode_rvl(content: bytes, source: str) -> UInt16[np.ndarray, "height width"]:
    """Decode an image. `source` names it in the error."""
    width = int.from_bytes(content[:4], "little")
    height = int.from_bytes(content[4:_HEADER_BYTES], "little")
    if len(content) > _HEADER_BYTES and 0 < min(width, height) <= max(width, height) <= MAX_IMAGE_SIDE:
        words = np.frombuffer(content, "<u4", (len(content) - _HEADER_BYTES) // 4, _HEADER_BYTES)
        depth = np.zeros(width * height, np.uint16)
        if _decode_words(words.astype(np.int64), depth):
            return depth.reshape(height, width)
    raise UserError(f"Cannot read {source}: its RVL depth is truncated or damaged.")


@jit(nogil=True)
def _decode_words(words: np.ndarray, depth: np.ndarray) -> bool:
    """Fill the zeroed `depth`, and return whether the stream describes exactly its pixels.

    The stream repeats: a count of zeros, a count n of other pixels, and n zigzag-coded differences. Each number is a
    series of nibbles, which hold three bits (the lowest first) and a continuation bit.
    """
    position = 0
    previous = 0
    pending_count = -2  # the differences to come; -2 before a count of zeros, and -1 before a count of other pixels
    value = 0
    shift = 0
    for nibble_index in range(8 * len(words)):
        nibble = (words[nibble_index >> 3] >> (28 - 4 * (nibble_index & 7))) & 15
        value |= (nibble & 7) << shift
        shift += 3
        if shift > 33:
            return False
        if nibble & 8:
            continue
        if pending_count == -2:
            position += value
            pending_count = -1
        elif pending_count == -1:
            pending_count = value
        else:
            previous += (value >> 1) ^ -(value & 1)
            depth[position] = previous
            position += 1
            pending_count -= 1
        if position + max(pending_count, 0) > len(depth):
            return False
        if pending_count == 0:
            if position == len(depth):
                return True
            pending_count = -2
        value = 0
        shift = 0
    return False
