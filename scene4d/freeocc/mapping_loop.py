"""The loop that feeds a recording to a `Mapper`, for both `scene4d map` and `FreeOccModule`."""

import logging
from collections.abc import Callable, Iterable

from tqdm import tqdm

from scene4d.freeocc.mapper import Mapper
from scene4d.io.indoor import Frame

logger = logging.getLogger(__name__)


def add_frames(
    mapper: Mapper,
    frames: Iterable[Frame],
    frame_count: int,
    description: str = "Mapping",
    start_index: int = 0,
    after_frame: Callable[[Frame], bool] | None = None,
) -> None:
    """Add each frame to `mapper`, with a progress bar. The caller then calls `mapper.finish()`.

    Args:
        mapper: It already holds the frames before `start_index`.
        frames: The recording's frames from `start_index` on.
        frame_count: The length of the whole recording.
        description: The label of the progress bar, which is shown at the log level INFO.
        start_index: The index of the first of `frames`.
        after_frame: Called after each frame is added. The loop ends if it returns False.
    """
    is_quiet = not logger.isEnabledFor(logging.INFO)
    with tqdm(
        frames, description, frame_count, mininterval=1, disable=is_quiet, unit="frame", initial=start_index
    ) as bar:
        for frame in bar:
            mapper.add(frame)
            if after_frame is not None and not after_frame(frame):
                break
