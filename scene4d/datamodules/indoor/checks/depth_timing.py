"""Whether depth is early or late, judged by how it agrees between views when it is taken from other frames."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from scene4d.datamodules.indoor.checks.frame_pairs import FramePair, estimate_motion
from scene4d.datamodules.indoor.checks.views import ViewCache

_SHORT_FRAME_OFFSETS = (-1, 1, -2, 2)
_MIN_PAIR_COUNT = 4
_MAX_AGREEMENT_LOSS = 0.05
_MIN_DISAGREEMENT_RATIO = 2.5
_MIN_DISAGREEMENT = 0.1  # below it, no offset is searched


def is_offset_contradicted(views: ViewCache, pairs: Sequence[FramePair], frame_offset: int) -> bool:
    """Return whether the depth of the frames `frame_offset` later agrees worse between views than the given depth."""
    given, shifted = _compare_agreements(views, pairs, frame_offset)
    return shifted < given - _MAX_AGREEMENT_LOSS


def find_offset_by_agreement(views: ViewCache, pairs: Sequence[FramePair]) -> int | None:
    """Return the short frame offset under which the depth agrees far better between views, if there is one."""
    best_offset = None
    best_agreement = 0.0
    for offset in _SHORT_FRAME_OFFSETS:
        given, shifted = _compare_agreements(views, pairs, offset)
        if 1 - given > max(_MIN_DISAGREEMENT_RATIO * (1 - shifted), _MIN_DISAGREEMENT) and shifted > best_agreement:
            best_offset = offset
            best_agreement = shifted
    return best_offset


def _compare_agreements(views: ViewCache, pairs: Sequence[FramePair], frame_offset: int) -> tuple[float, float]:
    """Return the median agreement of the same pairs without and with the offset; (1, 1) if too few can be compared."""
    agreements = []
    for pair in pairs:
        depth_views = [views.get_view(index + frame_offset) for index in (pair.source_index, pair.target_index)]
        depths = [view.depth for view in depth_views if view is not None and view.depth is not None]
        if len(depths) == 2 and pair.observed_agreement is not None:
            source = pair.source.with_depth(depths[0])
            target = pair.target.with_depth(depths[1])
            shifted_pair = replace(pair, source=source, target=target, motion=estimate_motion(source, target))
            agreements.append((pair.observed_agreement, shifted_pair.observed_agreement or 0.0))
    given, shifted = np.median(agreements, axis=0).tolist() if len(agreements) >= _MIN_PAIR_COUNT else (1.0, 1.0)
    return given, shifted
