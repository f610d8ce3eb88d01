"""What `scene4d inspect` finds out about a recording or a dataset."""

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import UInt8


@dataclass
class Inspection:
    """The sections of the report. Each list item is a sentence.

    Attributes:
        found: A description of each part of the input, by its label.
        left_out: What is present but not used, with the reason.
        checks: The results of the input checks that passed.
        problems: The errors of the input checks that failed.
        overlays: RGB images with depth, LiDAR or boxes drawn on them, by caption.
    """

    found: dict[str, str] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    checks: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    overlays: dict[str, UInt8[np.ndarray, "height width 3"]] = field(default_factory=dict)
