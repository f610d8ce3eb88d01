"""The figure of a 2D floor plan."""

from collections.abc import Sequence

import cv2
import numpy as np

from scene4d.freeocc.exports.navigation import Frontier
from scene4d.io.nav2 import FloorPlan
from scene4d.io.occupancy import FREE, OCCUPIED, UNKNOWN
from scene4d.report.colours import GOAL_COLOUR, STATE_COLOURS, TRAJECTORY_COLOUR
from scene4d.report.page import FigureImage
from scene4d.report.plots import append_legend, draw_labels, draw_scale_bar
from scene4d.report.top_view import STATE_LEGEND, TRAJECTORY_LEGEND

_LONGER_SIDE_PX = 900


def draw_floor_plan_figures(plan: FloorPlan, frontiers: Sequence[Frontier] = ()) -> dict[str, FigureImage]:
    """Return by caption the plan with x to the right and y up, the camera's path, and the numbered `frontiers`."""
    colours = np.array([STATE_COLOURS[state] for state in (UNKNOWN, FREE, OCCUPIED)], np.uint8)[plan.state]
    for frontier in frontiers:
        colours[*plan.locate_cells(frontier.positions).T] = GOAL_COLOUR
    zoom = _LONGER_SIDE_PX / max(plan.state.shape)
    zoom = zoom if zoom < 1 else int(zoom)
    width, height = (max(round(zoom * side), 1) for side in plan.state.shape)
    interpolation = cv2.INTER_AREA if zoom < 1 else cv2.INTER_NEAREST
    image = cv2.resize(np.ascontiguousarray(colours.swapaxes(0, 1)[::-1]), (width, height), interpolation=interpolation)
    pixels_per_metre = zoom / plan.resolution

    def project_points(positions: np.ndarray) -> np.ndarray:
        return ((positions - plan.origin) * [pixels_per_metre, -pixels_per_metre] + [0, height]).astype(np.int32)

    cv2.polylines(image, [project_points(plan.path)], False, TRAJECTORY_COLOUR, 1, cv2.LINE_AA)
    labels = [("start", project_points(plan.path[0]))]
    for rank, frontier in enumerate(frontiers, 1):
        labels.append((str(rank), project_points(frontier.positions.mean(0))))
    legend = [*STATE_LEGEND, TRAJECTORY_LEGEND, *[("frontier", GOAL_COLOUR)] * bool(frontiers)]
    image = draw_scale_bar(draw_labels(image, labels), pixels_per_metre)
    return {"The floor plan, with x to the right and y up": append_legend(image, legend)}
