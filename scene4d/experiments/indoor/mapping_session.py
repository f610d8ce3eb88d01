"""Maps a recording so that no signal or error loses the work: periodic snapshots, and resuming from the last."""

import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from scene4d.datamodules.indoor.recording_reader import Recording
from scene4d.experiments.indoor.map_input import MapInput
from scene4d.experiments.specs.map import SNAPSHOT_FILE, TRAJECTORY_FILE
from scene4d.freeocc.mapper import Mapper
from scene4d.freeocc.mapping_loop import add_frames
from scene4d.freeocc.storage import FILE_NAME, save_map
from scene4d.io.files import atomic_write
from scene4d.io.indoor import Frame
from scene4d.io.trajectory import read_trajectory, write_trajectory
from scene4d.utils.errors import UserError
from scene4d.utils.resource_errors import is_out_of_memory
from scene4d.utils.signals import defer_stop, stop_requested
from scene4d.utils.threads import READER_COUNT, map_in_threads

logger = logging.getLogger(__name__)

_MIN_SAVE_INTERVAL = 10.0  # seconds, by default
_MAX_SAVE_TIME_FRACTION = 0.025  # by default, the interval grows with the time that a snapshot takes


class MappingSession:
    """One attempt at mapping `frames` into `output_directory`.

    `snapshot.safetensors` there holds the state to resume from. `map.safetensors` and `trajectory.txt` hold the
    longest map so far, and are never replaced by a map of fewer frames.

    Args:
        save_interval: Seconds between snapshots. None adapts it to the time that they take.
        after_frame: Called after each frame.
        aligns_to_floor: Whether the finished map and its trajectory are moved into the floor's frame.

    Attributes:
        frame_count: The frames in the map, including those of earlier attempts.
        elapsed_seconds: The time spent on those frames.
        error: What ended the attempt early, other than a signal.
        has_saved_map: Whether `run` has saved the mapper's final map.
    """

    def __init__(
        self,
        mapper: Mapper,
        frames: MapInput,
        output_directory: Path,
        save_interval: float | None = None,
        after_frame: Callable[[], object] = lambda: None,
        aligns_to_floor: bool = False,
    ) -> None:
        self.frame_count = 0
        self.elapsed_seconds = 0.0
        self.error: Exception | None = None
        self.has_saved_map = False
        self._mapper = mapper
        self._frames = frames
        self._directory = output_directory
        self._snapshot_path = output_directory / SNAPSHOT_FILE
        self._save_interval = save_interval
        self._after_frame = after_frame
        self._aligns_to_floor = aligns_to_floor
        self._is_live = isinstance(frames, Recording) and frames.manifest.is_live
        self._saved_frame_count = self._count_saved_frames()
        self._start_time = 0.0
        self._next_save_time = 0.0

    @property
    def is_complete(self) -> bool:
        return self.error is None and self.frame_count == len(self._frames)

    def run(self) -> None:
        """Map the remaining frames, or those until a signal or an error, and save the map.

        A stop signal is only recorded, so that no frame is left half added; the caller raises it afterwards.
        """
        self._resume()
        self._start_time = time.perf_counter() - self.elapsed_seconds
        self._schedule_save(0.0)
        with defer_stop():
            with self._record_error():
                frames = self._read_frames()
                add_frames(self._mapper, frames, len(self._frames), "Mapping", self.frame_count, self._on_frame_added)
                if 0 < self.frame_count < len(self._frames):  # not after an error in the mapper, whose state is unknown
                    self._save_snapshot()
            if self.frame_count >= max(self._saved_frame_count, 1):
                self._finish_and_save()

    def remove_snapshot(self) -> None:
        self._snapshot_path.unlink(missing_ok=True)

    def _count_saved_frames(self) -> int:
        """Return the number of frames in the map that an earlier attempt has left."""
        if not (self._directory / FILE_NAME).exists():
            return 0
        if self._is_live:
            raise UserError(
                f"{self._directory} holds a map from a live camera, which cannot be resumed. To continue that map, "
                f"set map={self._directory} and choose another out=."
            )
        if not (self._directory / TRAJECTORY_FILE).exists():
            return len(self._frames)
        last_time = read_trajectory(self._directory / TRAJECTORY_FILE)[0].max(initial=-np.inf)
        return int(np.searchsorted(self._frames.times, last_time + 1e-5))  # the file's times are rounded

    def _resume(self) -> None:
        for temporary_path in self._directory.glob(f".{'[0-9a-f]' * 32}.safetensors"):  # from a kill in `atomic_write`
            temporary_path.unlink()
        if self._snapshot_path.exists() and not self._is_live:
            metadata = self._mapper.load_snapshot(self._snapshot_path, self._frames)
            self.frame_count = metadata["frame_count"]
            self.elapsed_seconds = metadata["elapsed_seconds"]
            if self.frame_count > len(self._frames):
                raise UserError(f"{self._snapshot_path} holds more frames than the input. Choose another out=.")
            logger.info("Resuming at frame %d of %d.", self.frame_count, len(self._frames))
        elif self._saved_frame_count:
            logger.info("There is no snapshot, so mapping starts over. The saved map stays until this one is longer.")

    def _read_frames(self) -> Iterator[Frame]:
        """Yield the remaining frames. An unreadable one ends them, which leaves the mapper in a consistent state."""
        with self._record_error():
            if isinstance(self._frames, Recording):
                yield from self._frames.iterate_from(self.frame_count)
            else:
                indices = range(self.frame_count, len(self._frames))
                yield from map_in_threads(self._frames.__getitem__, indices, READER_COUNT)

    def _on_frame_added(self, frame: Frame) -> bool:
        self.frame_count = frame.index + 1
        self._after_frame()
        if stop_requested.is_set():
            return False
        if time.perf_counter() >= self._next_save_time and self.frame_count < len(self._frames):
            self._save_snapshot()
        return True

    def _schedule_save(self, save_seconds: float) -> None:
        interval = self._save_interval
        if interval is None:
            interval = max(_MIN_SAVE_INTERVAL, save_seconds / _MAX_SAVE_TIME_FRACTION)
        self._next_save_time = time.perf_counter() + interval

    def _save_snapshot(self) -> None:
        """Save the state to resume from. It is also a valid map, so it becomes the saved map if it is longer."""
        has_keyframes = bool(self._mapper.map.keyframes)  # waits for the frames in flight, which is not lost time
        save_start_time = time.perf_counter()
        metadata = {"frame_count": self.frame_count, "elapsed_seconds": save_start_time - self._start_time}
        self._mapper.save_snapshot(self._snapshot_path, metadata)
        if has_keyframes and self.frame_count > self._saved_frame_count and self._save_trajectory():
            with atomic_write(self._directory / FILE_NAME) as temporary_path:
                try:
                    os.link(self._snapshot_path, temporary_path)
                except OSError:  # the file system has no hard links
                    shutil.copyfile(self._snapshot_path, temporary_path)
            self._saved_frame_count = self.frame_count
        self._schedule_save(time.perf_counter() - save_start_time)

    def _finish_and_save(self) -> None:
        # Finishing starts threads, which can hang once memory has run out.
        if self.error is None or not is_out_of_memory(self.error):
            with self._record_error():
                self._mapper.finish(thorough=self.is_complete)
                if self._aligns_to_floor:
                    self._move_to_floor_frame()
                if self.is_complete and self._mapper.map.language:
                    self._mapper.objects()  # stores their ids in the map
        self.elapsed_seconds = time.perf_counter() - self._start_time
        with self._record_error():
            if (self.is_complete or len(self._mapper.map.gaussians)) and self._save_trajectory():
                save_map(self._directory / FILE_NAME, self._mapper.map)
                self.has_saved_map = True

    def _move_to_floor_frame(self) -> None:
        try:
            self._mapper.move_to_floor_frame()
        except UserError as error:
            raise UserError(
                f"frame=floor is not possible. {error} The map in {self._directory} is in the trajectory's frame, "
                "and `scene4d export frame=floor` takes up= and camera_height=."
            ) from None

    def _save_trajectory(self) -> bool:
        """Write the poses, if there are any. They go before the map, so that they never understate its length."""
        poses = dict(sorted(self._mapper.trajectory().items()))
        if poses:
            times = self._frames.times
            write_trajectory(self._directory / TRAJECTORY_FILE, [times[index] for index in poses], list(poses.values()))
        return bool(poses)

    @contextmanager
    def _record_error(self) -> Iterator[None]:
        """Keep the first error after which the map so far can still be saved: bad input, a limit, or no memory."""
        try:
            yield
        except Exception as error:
            if not (isinstance(error, UserError) or is_out_of_memory(error)):
                raise
            self.error = self.error or error.with_traceback(None)  # its frames may hold what filled the memory
