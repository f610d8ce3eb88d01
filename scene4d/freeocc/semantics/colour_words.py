"""Basic colour words in a query. Embeddings blend between adjacent objects, so a named colour is tested directly."""

import cv2
import numpy as np
from jaxtyping import Bool, Float32

from scene4d.freeocc.semantics.language import normalise_text

# Wide ranges of hue in degrees, saturation and value.
_HSV_RANGES = {
    "red": ((-30, 20), (0.3, 1), (0.1, 1)),
    "orange": ((10, 45), (0.35, 1), (0.3, 1)),
    "yellow": ((35, 75), (0.25, 1), (0.3, 1)),
    "green": ((55, 180), (0.15, 1), (0, 1)),
    "blue": ((175, 265), (0.15, 1), (0.1, 1)),
    "purple": ((245, 320), (0.15, 1), (0.1, 1)),
    "pink": ((-70, 15), (0.1, 0.85), (0.4, 1)),
    "brown": ((0, 50), (0.2, 1), (0.1, 0.85)),
    "beige": ((15, 65), (0.08, 0.55), (0.4, 1)),
    "grey": ((0, 360), (0, 0.25), (0.15, 0.85)),
    "gray": ((0, 360), (0, 0.25), (0.15, 0.85)),
    "black": ((0, 360), (0, 1), (0, 0.45)),
    "white": ((0, 360), (0, 0.35), (0.35, 1)),
}

COLOUR_WORDS = tuple(_HSV_RANGES)


def parse_colour_word(text: str) -> str | None:
    """Return the colour of a text such as "the red cup": its only colour word, if that comes first and is not alone."""
    words = [word for word in normalise_text(text).split() if word not in ("a", "an", "the")]
    if len(words) > 1 and words[0] in _HSV_RANGES and _HSV_RANGES.keys().isdisjoint(words[1:]):
        return words[0]
    return None


def compute_colour_mask(rgb: Float32[np.ndarray, "n 3"], colour: str) -> Bool[np.ndarray, " n"]:
    """Return which RGB values in [0, 1] have the `colour` that `parse_colour_word` returned."""
    hue, saturation, value = cv2.cvtColor(rgb[None], cv2.COLOR_RGB2HSV)[0].T
    (min_hue, max_hue), (min_saturation, max_saturation), (min_value, max_value) = _HSV_RANGES[colour]
    has_hue = (hue - min_hue) % 360 <= max_hue - min_hue
    has_saturation = (saturation >= min_saturation) & (saturation <= max_saturation)
    return has_hue & has_saturation & (value >= min_value) & (value <= max_value)
