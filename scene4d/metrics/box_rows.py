"""Boxes as the rows of one float64 array, which is what the detection and tracking metrics store per timestamp."""

import numpy as np
import torch
from jaxtyping import Float64

from scene4d.geometry.boxes import Boxes

BoxRows = Float64[np.ndarray, "n 12"]
# Columns of `BoxRows`.
XY = slice(0, 2)
SIZE = slice(2, 5)
YAW = 5
VELOCITY = slice(6, 8)
LABEL, ATTRIBUTE, TRACK, SCORE = range(8, 12)


def convert_boxes_to_rows(boxes: Boxes) -> BoxRows:
    """Return the [n] boxes of one timestamp as rows, without the padding."""
    scalar_columns = (field[:, None] for field in (boxes.label, boxes.attribute, boxes.track, boxes.score))
    columns = (boxes.centre[:, :2], boxes.size, boxes.yaw[:, None], boxes.velocity, *scalar_columns)
    rows = torch.cat([column.detach().double() for column in columns], 1).cpu().numpy()
    return rows[rows[:, LABEL] >= 0]
