"""One object of a map."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float32, Float64

from scene4d.freeocc.objects.boxes import UprightBox


@dataclass
class MapObject:
    """An object instance, in the map's world frame."""

    id: int  # >= 1; kept as the map grows, is corrected, saved or continued
    label: str
    score: float  # the probability of `label`, 0..1
    box: UprightBox
    points: Float64[np.ndarray, "voxels 3"]  # on its observed surface
    embedding: Float32[np.ndarray, " channels"] | None = None  # of its image crops, in the map's text space
