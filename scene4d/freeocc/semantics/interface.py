"""The interface between a source of semantics and the mapper."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

import cv2
import numpy as np
from jaxtyping import Float32, Integer, UInt8
from torch import Tensor

from scene4d.freeocc.semantics.language import Language
from scene4d.io.indoor import Frame
from scene4d.utils.errors import UserError

MAX_SEGMENTS = 2**15 - 1  # per image, because a map stores segment ids as int16
_MAX_SUPERPIXEL_COUNT = 20_000  # leaves ids for the rounding of the superpixel grid, and for SAM's masks


class Segments(NamedTuple):
    """A segmentation of an image, with one embedding per segment."""

    ids: Integer[np.ndarray, "height width"]  # indices into `embeddings`, or -1; covers the image at any resolution
    embeddings: Float32[Tensor, "segments channels"]  # of unit length, on the CPU

    def resize(self, width: int, height: int) -> "Segments":
        """Return the segments with `ids` resampled by nearest neighbour."""
        ids = cv2.resize(self.ids.astype(np.int16), (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
        return Segments(ids, self.embeddings)


class Semantics(Protocol):
    """A source of semantics.

    Attributes:
        language: Embeds text in the space of the segments' embeddings.
        novelty: A keyframe is segmented if this fraction of its surface has no comparable view yet; 0 segments all.
    """

    language: Language
    novelty: float

    def segment(self, frame: Frame) -> Segments | None:
        """Return the frame's segments, or None if there are none for it."""


class ImageSemantics(ABC):
    """The base of the `Semantics` that need only the image."""

    language: Language
    novelty: float

    @abstractmethod
    def segment_image(self, image: UInt8[np.ndarray, "height width 3"]) -> Segments:
        """Return the segments of an RGB image."""

    def segment(self, frame: Frame) -> Segments:
        return self.segment_image(frame.image)


def get_semantics_name(semantics: Semantics | None) -> str:
    """Return the value of `semantics` in a run's protocol: `protocol_name` if the class sets one, else its name."""
    if semantics is None:
        return "none"
    return vars(type(semantics)).get("protocol_name", type(semantics).__name__)


def validate_segmentation_settings(segments: int, novelty: float = 0.0) -> None:
    """Raise `UserError` if `semantics.segments` or `semantics.novelty` is out of range."""
    if not 1 <= segments <= _MAX_SUPERPIXEL_COUNT:
        raise UserError(f"semantics.segments must be from 1 to {_MAX_SUPERPIXEL_COUNT}, got {segments!r}.")
    if not 0 <= novelty <= 1:
        raise UserError(f"semantics.novelty must be from 0 to 1, got {novelty!r}.")
