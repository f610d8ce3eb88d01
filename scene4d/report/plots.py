"""Plots, legends, colour bars, scale bars and mosaics as RGB arrays."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import numpy as np
import torch
from jaxtyping import Float, Integer, UInt8
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont

from scene4d.report.colours import DRIVING_DEPTH_RANGE_M, Colour, colourise_depth
from scene4d.report.page import FigureImage

Legend = list[tuple[str, Colour]]

_MAX_LABEL_LENGTH = 48
_LEGEND_LINE_HEIGHT_PX = 22
_MAX_LEGEND_ENTRIES = 30
_MAX_MARKED_POINTS = 50
_FONT_SIZE_PX = 14
_DISPLAY_WIDTH_PX = 1100  # of the page; a wider figure is shown smaller, so its text is drawn larger
_COLOUR_BAR_SIZE_PX = (420, 14)
_SCALE_BAR_FRACTION = 0.25  # the longest bar, as a fraction of the image's width
_ROUND_LENGTHS = np.outer(10.0 ** np.arange(-4, 7), (1, 2, 5)).ravel()


def make_axes(x_label: str, y_label: str, size_inches: tuple[float, float] = (7, 3.5)) -> Axes:
    """Return the axes of a new figure at 100 dpi, without pyplot's global state."""
    return Figure(figsize=size_inches, dpi=100, layout="constrained").add_subplot(xlabel=x_label, ylabel=y_label)


def rasterise_axes(axes: Axes) -> FigureImage:
    """Add a legend of the labelled artists, whose text is never parsed as mathtext, and render the figure."""
    for text in axes.legend().get_texts():
        text.set_parse_math(False)
    canvas = FigureCanvasAgg(axes.figure)  # type: ignore[arg-type]
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()


def draw_line_plot(
    lines: Mapping[str, Float[np.ndarray, "2 n"]], x_label: str, y_label: str, equal: bool = False
) -> FigureImage:
    """Plot each (x, y) line under its name. `equal` gives both axes the same scale."""
    axes = make_axes(x_label, y_label)
    for name, (x, y) in lines.items():
        axes.plot(x, y, marker="." if len(x) < _MAX_MARKED_POINTS else None, label=name)
    if equal:
        axes.axis("equal")
    return rasterise_axes(axes)


def make_legend(
    labels: Integer[np.ndarray, "*shape"], names: Sequence[str], colours: UInt8[np.ndarray, "labels 3"]
) -> Legend:
    """Return the most frequent `labels`, which index `names` and `colours`. A label without a name is left out."""
    counts = np.bincount(labels.ravel(), minlength=len(names))[: len(names)]
    present_labels = [label for label in np.argsort(-counts, kind="stable") if counts[label] and names[label]]
    return [(names[label], tuple(colours[label].tolist())) for label in present_labels[:_MAX_LEGEND_ENTRIES]]


def append_legend(image: FigureImage, legend: Legend) -> FigureImage:
    """Return `image` with `legend` to its right."""
    height, width = image.shape[:2]
    zoom = _get_text_zoom(width)
    font = _load_font(zoom)
    line_height = round(zoom * _LEGEND_LINE_HEIGHT_PX)
    text_width = max((font.getlength(_format_label(name)) for name, _ in legend), default=0)
    canvas = _pad_to_canvas(image, round(text_width) + 2 * line_height, max(line_height * len(legend) + 6 - height, 0))
    draw = ImageDraw.Draw(canvas)
    for index, (name, colour) in enumerate(legend):
        top = 6 + line_height * index
        draw.rectangle((width + 10 * zoom, top, width + 26 * zoom, top + 16 * zoom), colour, "grey")
        draw.text((width + 32 * zoom, top), _format_label(name), "black", font)
    return np.asarray(canvas)


def get_length_unit(is_metric: bool) -> str:
    """Return the name of a map's unit of length."""
    return "m" if is_metric else "arbitrary units"


def round_down_length(length: float) -> float:
    """Return the largest of 1, 2 and 5 times a power of ten that does not exceed `length`."""
    return float(_ROUND_LENGTHS[max(int(np.searchsorted(_ROUND_LENGTHS, length, "right")) - 1, 0)])


def append_depth_colour_bar(
    image: FigureImage, near: float = DRIVING_DEPTH_RANGE_M[0], far: float = DRIVING_DEPTH_RANGE_M[1], unit: str = "m"
) -> FigureImage:
    """Return `image` with the colour bar of `colourise_depth(depth, near, far)` below it."""
    height, width = image.shape[:2]
    zoom = _get_text_zoom(width)
    font = _load_font(zoom)
    bar_width, bar_height = (round(zoom * length) for length in _COLOUR_BAR_SIZE_PX)
    title = f"depth ({unit})"
    left = round(font.getlength(title)) + 2 * bar_height
    top = height + bar_height // 2
    canvas = _pad_to_canvas(image, max(left + bar_width + 2 * bar_height - width, 0), round(3.3 * bar_height))
    colours = colourise_depth(torch.from_numpy(np.geomspace(near, far, bar_width)), near, far)
    canvas.paste(Image.fromarray(np.tile(colours, (bar_height, 1, 1))), (left, top))
    draw = ImageDraw.Draw(canvas)
    draw.text((2, top + bar_height / 2), title, "black", font, "lm")
    min_ratio = (far / near) ** 0.08  # between an end of the bar and the nearest tick
    inner_ticks = _ROUND_LENGTHS[np.digitize(_ROUND_LENGTHS, (near * min_ratio, far / min_ratio)) == 1]
    for tick in near, *inner_ticks, far:
        x = left + (bar_width - 1) * np.log(tick / near) / np.log(far / near)
        draw.line((x, top + bar_height, x, top + 1.3 * bar_height), "black")
        text = np.format_float_positional(tick, 2, fractional=False, trim="-")
        draw.text((x, top + 1.4 * bar_height), text, "black", font, "ma")
    return np.asarray(canvas)


def draw_scale_bar(image: FigureImage, pixels_per_metre: float, unit: str = "m") -> FigureImage:
    """Return `image` with a scale bar of a round length below it."""
    height, width = image.shape[:2]
    zoom = _get_text_zoom(width)
    font = _load_font(zoom)
    length = round_down_length(_SCALE_BAR_FRACTION * max(width, 200) / pixels_per_metre)
    text = f"{length:g} {unit}"
    right = 10 + round(length * pixels_per_metre)
    canvas = _pad_to_canvas(image, max(right + round(font.getlength(text)) + 16 - width, 0), round(28 * zoom))
    draw = ImageDraw.Draw(canvas)
    middle = height + round(15 * zoom)
    draw.rectangle((10, middle - 2, right - 1, middle + 2), "black")
    draw.text((right + 8, middle), text, "black", font, "lm")
    return np.asarray(canvas)


def draw_labels(
    image: FigureImage,
    labels: Iterable[tuple[str, Sequence[float] | np.ndarray]],
    border_colours: Sequence[Sequence[int]] = (),
) -> FigureImage:
    """Write each text beside its (column, row), the most important first. One that has no free space is left out."""
    canvas = Image.fromarray(image)
    draw = ImageDraw.Draw(canvas)
    font = _load_font(_get_text_zoom(canvas.width))
    is_covered = np.zeros(image.shape[:2], bool)
    for index, (text, (column, row)) in enumerate(labels):
        text = _format_label(text)
        width = round(font.getlength(text)) + 6
        height = round(font.size) + 5
        for offset in -height - 2, 2, -2 * height - 3, height + 3:
            left = max(min(round(column - width / 2), canvas.width - width), 0)
            top = max(min(round(row + offset), canvas.height - height), 0)
            region = is_covered[top : top + height + 1, left : left + width + 1]
            if not region.any():
                region[:] = True
                border = tuple(border_colours[index]) if border_colours else "grey"
                draw.rectangle((left, top, left + width, top + height), "white", border, 1 + bool(border_colours))
                draw.text((left + 3, top + height / 2), text, "black", font, "lm")
                break
    return np.asarray(canvas).copy()


def tile_images(images: Sequence[FigureImage], column_count: int) -> FigureImage:
    """Arrange images of one size in rows of `column_count`, and fill the last row with white."""
    tiles = [*images, *[np.full_like(images[0], 255)] * (-len(images) % column_count)]
    return np.vstack([np.hstack(tiles[start : start + column_count]) for start in range(0, len(tiles), column_count)])


def _format_label(text: str) -> str:
    """Return `text` as one line of bounded length."""
    line = " ".join(text.split())
    return line if len(line) <= _MAX_LABEL_LENGTH else f"{line[: _MAX_LABEL_LENGTH - 1]}…"


def _get_text_zoom(image_width: int) -> float:
    return max(image_width / _DISPLAY_WIDTH_PX, 1.0)


@cache
def _load_font(zoom: float) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(findfont("DejaVu Sans"), round(zoom * _FONT_SIZE_PX))


def _pad_to_canvas(image: FigureImage, right_px: int, bottom_px: int) -> Image.Image:
    return Image.fromarray(np.pad(image, ((0, bottom_px), (0, right_px), (0, 0)), constant_values=255))
