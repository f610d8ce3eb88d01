"""Open-vocabulary segmentation of one image, with the features that the mapper uses."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int64, UInt8

from scene4d.freeocc.semantics.interface import ImageSemantics
from scene4d.freeocc.semantics.pooled import PooledSemantics
from scene4d.utils.errors import UserError


class Segmenter:
    """Open-vocabulary segmentation; by default with SigLIP 2 and DINOv2, as in `scene4d map`."""

    def __init__(self, semantics: ImageSemantics | None = None) -> None:
        self.semantics = semantics or PooledSemantics()

    def label(
        self, image: UInt8[np.ndarray, "height width 3"], names: Sequence[str]
    ) -> Int64[np.ndarray, "height width"]:
        """Return, for each pixel of an RGB image, the index of the most similar of `names`."""
        image = np.ascontiguousarray(image)
        if image.ndim != 3 or image.shape[2] != 3 or image.dtype != np.uint8 or not image.size:
            raise UserError(
                f"image must be a uint8 RGB array [height, width, 3], got {image.dtype} {list(image.shape)}."
            )
        text_embeddings = self.semantics.language.embed(names)
        segments = self.semantics.segment_image(image).resize(image.shape[1], image.shape[0])
        return (segments.embeddings @ text_embeddings.T).argmax(1).numpy()[segments.ids]
