"""The colours of classes, tracks and depth."""

import colorsys
import zlib
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Integer, UInt8
from matplotlib import colormaps
from torch import Tensor

from scene4d.io.occupancy import FREE, OCCUPIED, UNKNOWN

Colour = tuple[int, int, int]  # RGB

TRAJECTORY_COLOUR = (255, 40, 40)
MATCH_COLOUR = (255, 0, 255)
GOAL_COLOUR = (0, 110, 255)
GROUND_TRUTH_COLOUR = (60, 230, 60)
PREDICTION_COLOUR = (255, 60, 200)
STATE_COLOURS = {FREE: (255, 255, 255), OCCUPIED: (0, 0, 0), UNKNOWN: (190, 190, 190)}
DRIVING_DEPTH_RANGE_M = (2.0, 80.0)
_UNLABELLED_COLOUR = (90, 90, 90)
_PALETTE = np.concatenate([colormaps[name](np.r_[0:20:2, 1:20:2], bytes=True)[:, :3] for name in ("tab20", "tab20b")])
# The common classes, each with its names in other datasets. Indoor and street classes may share a colour.
_COMMON_CLASS_COLOURS: dict[tuple[str, ...], Colour] = {
    ("floor",): (196, 176, 140),
    ("wall",): (150, 170, 200),
    ("ceiling",): (215, 215, 170),
    ("door",): (140, 86, 40),
    ("window",): (90, 210, 235),
    ("chair",): (255, 127, 14),
    ("table",): (31, 100, 200),
    ("desk",): (20, 40, 120),
    ("sofa", "couch"): (200, 30, 40),
    ("bed",): (148, 103, 189),
    ("cabinet",): (0, 135, 130),
    ("shelf", "shelves"): (240, 200, 20),
    ("bookshelf",): (130, 125, 20),
    ("countertop", "counter"): (250, 160, 170),
    ("television", "tv", "tvs"): (30, 30, 30),
    ("monitor",): (80, 20, 110),
    ("plant", "vegetation"): (44, 160, 44),
    ("picture", "painting"): (160, 225, 90),
    ("rug", "carpet"): (120, 20, 50),
    ("curtain",): (205, 175, 240),
    ("lamp",): (255, 240, 120),
    ("cushion", "pillow"): (140, 235, 190),
    ("road", "driveable surface"): (128, 100, 140),
    ("sidewalk",): (225, 170, 215),
    ("other flat",): (175, 130, 110),
    ("terrain",): (170, 220, 130),
    ("building", "manmade"): (185, 175, 160),
    ("fence", "barrier"): (150, 100, 40),
    ("pole",): (40, 40, 40),
    ("traffic light",): (250, 190, 110),
    ("traffic sign",): (240, 220, 0),
    ("traffic cone",): (255, 170, 0),
    ("sky",): (175, 220, 250),
    ("person", "pedestrian"): (230, 25, 75),
    ("rider", "cyclist"): (255, 130, 130),
    ("car", "vehicle"): (20, 90, 230),
    ("truck",): (255, 110, 20),
    ("bus",): (0, 190, 200),
    ("trailer",): (125, 125, 0),
    ("construction vehicle",): (200, 180, 60),
    ("train", "tram"): (0, 100, 100),
    ("motorcycle",): (110, 30, 190),
    ("bicycle",): (125, 10, 30),
    ("ego",): (20, 30, 90),
    ("other", "others"): (125, 125, 125),
}
_COLOURS_BY_CLASS = {name: colour for names, colour in _COMMON_CLASS_COLOURS.items() for name in names}
_MAX_CLASS_HUE = 0.76  # the hues beyond it are close to `MATCH_COLOUR`
_UINT8_LABEL_COUNT = 256


def get_palette_colours(indices: Integer[np.ndarray, "*shape"]) -> UInt8[np.ndarray, "*shape 3"]:
    """Return the colours of track ids. The 40 colours repeat, and the most distinct come first."""
    return _PALETTE[indices % len(_PALETTE)]


def get_class_colours(names: Sequence[str]) -> UInt8[np.ndarray, "names 3"]:
    """Return the colour of each class. It depends only on the name, so it is the same in every figure and run."""
    return np.array([_get_class_colour(name) for name in names], np.uint8).reshape(-1, 3)


def make_label_colours(names: Sequence[str], first_label: int = 1) -> UInt8[np.ndarray, "labels 3"]:
    """Return a lookup table in which `names[0]` has the label `first_label`. Every other uint8 label is grey."""
    colours = np.full((max(first_label + len(names), _UINT8_LABEL_COUNT), 3), _UNLABELLED_COLOUR, np.uint8)
    colours[first_label : first_label + len(names)] = get_class_colours(names)
    return colours


def colourise_depth(
    depth: Float[Tensor, "*shape"], near: float = DRIVING_DEPTH_RANGE_M[0], far: float = DRIVING_DEPTH_RANGE_M[1]
) -> UInt8[np.ndarray, "*shape 3"]:
    """Map depth in metres logarithmically from `near` (blue) to `far` (red). A depth of 0 is black."""
    metres = depth.float().cpu().numpy()
    fraction = np.log(metres.clip(near, far) / near) / np.log(far / near)
    return colormaps["turbo"](fraction, bytes=True)[..., :3] * (metres > 0)[..., None]


def _get_class_colour(name: str) -> Colour:
    name = name.casefold().replace("_", " ").strip()
    if name in _COLOURS_BY_CLASS:
        return _COLOURS_BY_CLASS[name]
    hue, saturation, value, _ = (byte / 255 for byte in zlib.crc32(name.encode(errors="replace")).to_bytes(4))
    red, green, blue = colorsys.hsv_to_rgb(_MAX_CLASS_HUE * hue, 0.35 + 0.65 * saturation, 0.55 + 0.45 * value)
    return round(255 * red), round(255 * green), round(255 * blue)
