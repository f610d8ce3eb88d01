"""FreeOcc's four layers, one frame at a time."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

import numpy as np

from scene4d.freeocc.exports.esdf import compute_esdf
from scene4d.freeocc.exports.floor_frame import transform_to_floor_frame
from scene4d.freeocc.exports.mesh import IncrementalMesher
from scene4d.freeocc.mapping.floor_detection import find_floor
from scene4d.freeocc.mapping.gaussian_optimiser import AnchoredUpdate
from scene4d.freeocc.mapping.map_builder import IndexedPose, MapBuilder
from scene4d.freeocc.mapping.multi_session import MultiSessionSlam
from scene4d.freeocc.mapping.observations import Observation
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.objects.map_object import MapObject
from scene4d.freeocc.projection.projector import IncrementalProjector, grid_around, validate_voxel_size
from scene4d.freeocc.projection.rules import Rule
from scene4d.freeocc.query import MapIndex
from scene4d.freeocc.query.instances import Instance
from scene4d.freeocc.semantics.interface import Semantics
from scene4d.freeocc.slam.given import GivenPoses
from scene4d.freeocc.slam.interface import (
    ResumableSlam,
    Slam,
    SlamUpdate,
    close_slam,
    copy_frame,
    flush_slam,
    track_frame,
)
from scene4d.freeocc.snapshot import Snapshot, read_snapshot, write_snapshot
from scene4d.io.esdf import DistanceField
from scene4d.io.indoor import Frame
from scene4d.io.mesh import Mesh
from scene4d.io.occupancy import Occupancy
from scene4d.utils.devices import Device, resolve_device
from scene4d.utils.errors import UserError
from scene4d.utils.threads import HAS_SPARE_CORES, READER_COUNT

# The map may lag behind SLAM by this many updates, so that neither waits during the other's bursts of work.
_MAX_PENDING_UPDATES = 32 if HAS_SPARE_CORES else 8


class Mapper:
    """Call `add` with each frame, then `finish`. `occupancy` and `query` can be called at any time.

    The map is built on a second thread while SLAM tracks the next frames, so an error about a frame may be raised by
    a later call. All methods must be called from one thread. `close`, or a `with` block, stops the threads.

    Args:
        slam: The source of poses and depth.
        semantics: The source of embeddings; None maps geometry only.
        projection: The rule by which `occupancy` turns Gaussians into voxels; None is `Widened()`.
        voxel_size: Of `occupancy` and `query`, in metres.
        classes: The labels of `occupancy`; None is the vocabulary of `semantics`.
        scene_map: A saved map to continue, which is modified in place. It keeps its `spacing` and `elongation`.
        read_only: Only localise the frames in `scene_map`, which then stays as it is.
        spacing: Each voxel of this side, in metres, holds at most one Gaussian.
        elongation: A new Gaussian's length along its ray, over its width.
        pixels: The number of depths that a keyframe keeps.
        max_depth: Farther depth creates no Gaussians, in metres.
        novelty: The fraction of a frame's depth that must be new for it to be stored whole.
        update: The optimisation of the Gaussians; None is `AnchoredUpdate()`.
        device: For the optimisation and the projection.
    """

    def __init__(
        self,
        slam: Slam,
        semantics: Semantics | None = None,
        projection: Rule | None = None,
        *,
        voxel_size: float = 0.08,
        classes: Sequence[str] | None = None,
        scene_map: SceneMap | None = None,
        read_only: bool = False,
        spacing: float = 0.02,
        elongation: float = 3.0,
        pixels: int = 320 * 256,
        max_depth: float = 8.0,
        novelty: float = 0.01,
        update: AnchoredUpdate | None = None,
        device: Device = "auto",
    ) -> None:
        sizes = {"spacing": spacing, "elongation": elongation, "pixels": pixels, "max_depth": max_depth}
        for name, value in sizes.items():
            if not isinstance(value, int | float) or not value > 0:
                raise UserError(f"mapper.{name} must be a positive number, got {value!r}.")
        if not isinstance(novelty, int | float) or not 0 <= novelty <= 1:
            raise UserError(f"mapper.novelty must be a fraction from 0 to 1, got {novelty!r}.")
        if read_only and not (scene_map and scene_map.keyframes):
            raise UserError("mapper.read_only=true needs a saved map to localise in. Set map=.")
        self.read_only = read_only
        self.semantics = None if read_only else semantics
        self.rule = projection
        self.update = update or AnchoredUpdate()
        self.voxel_size = validate_voxel_size(voxel_size)
        self.pixels = pixels
        self.max_depth = max_depth
        self.novelty = novelty
        self.device = resolve_device(device)
        self.next_frame_index = 0  # one past the index of the last frame that was added
        self._classes = classes
        self._back_end = slam
        self._index: MapIndex | None = None
        self._latest_pose: IndexedPose | None = None
        self._world_from_tracking: np.ndarray | None = None  # set by `move_to_floor_frame`

        has_given_poses = isinstance(slam, GivenPoses)
        scene_map = scene_map or SceneMap(spacing, elongation, slam.metric, given_frame=has_given_poses)
        if scene_map.keyframes and scene_map.language:
            MapIndex(scene_map).list_objects(verify=False)  # stores the ids that a query of the saved map gives
        self._set_map(scene_map)
        self.slam: Slam = slam
        if scene_map.keyframes:
            self.slam = MultiSessionSlam(slam, scene_map, has_given_poses and scene_map.given_frame, read_only)
        self._preparation_pool = ThreadPoolExecutor(READER_COUNT, "scene4d-prepare")
        self._map_thread = ThreadPoolExecutor(1, "scene4d-map")
        self._pending_updates: deque[Future[None]] = deque()
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:  # the frames in flight could raise another error, which would hide this one
            self._stop_threads()

    @property
    def map(self) -> SceneMap:
        """The map, once every frame so far is in it. Later calls of `add` modify it; `map.copy()` keeps this state."""
        self._flush()
        return self._builder.scene_map

    def add(self, frame: Frame, wait: bool = True) -> None:
        """Track and map the next frame. Its arrays are copied, so the caller may reuse them.

        Without `wait`, a frame that would have to wait for the map thread is tracked but not mapped.
        """
        self._require_open("add")
        maps_frames = wait or len(self._pending_updates) < _MAX_PENDING_UPDATES
        self._submit_update(track_frame(self.slam, frame), maps_frames)
        self.next_frame_index = int(frame.index) + 1
        self._wait_for_updates(_MAX_PENDING_UPDATES if wait else sys.maxsize)

    def request_map_copy(self) -> Future[SceneMap]:
        """Return at once the future of a copy of the map, with the frames that have been tracked so far."""
        self._require_open("request_map_copy")
        return self._map_thread.submit(lambda: self._builder.scene_map.copy())

    def finish(self, thorough: bool = True) -> None:
        """Apply SLAM's last corrections and remove outliers. If `thorough`, also segment what has no embedding yet."""
        self._require_open("finish")
        for update in flush_slam(self.slam):
            self._submit_update(update)
        self._submit_update(self.slam.finish())
        if self.read_only:
            return
        if not self.map.keyframes:
            raise UserError(f"No frame has both a pose and depth within mapper.max_depth={self.max_depth:g}.")
        self._builder.finish(segment_remaining=thorough)

    def close(self) -> None:
        """Map the frames in flight, and stop the threads of the mapper and of its back end. It is idempotent.

        `map`, `occupancy`, `query` and `trajectory` keep working.
        """
        try:
            self._flush()
        finally:
            self._stop_threads()

    def trajectory(self) -> dict[int, np.ndarray]:
        """Return `world_from_camera` by frame index, for the frames that were tracked."""
        return {index: self._transform_pose(pose) for index, pose in self.slam.trajectory().items()}

    def get_latest_pose(self) -> IndexedPose | None:
        """Return the index and `world_from_camera` of the latest frame with depth that was tracked, without waiting.

        The index lags behind `next_frame_index` by the frames in flight, and stops while tracking is lost. The result
        is None before the first such frame, and until a saved map has been recognised.
        """
        return self._latest_pose and (self._latest_pose[0], self._transform_pose(self._latest_pose[1]))

    def move_to_floor_frame(self, up: Sequence[float] | None = None, camera_height: float | None = None) -> np.ndarray:
        """Close the mapper, and move the map and the trajectory into the frame whose z is up and 0 on the floor.

        Call it after `finish`. The arguments are those of `find_floor`. Returns the [4, 4] `floor_from_world`.
        """
        scene_map, floor_from_world = transform_to_floor_frame(self.map, find_floor(self.map, up, camera_height))
        self.close()
        self._set_map(scene_map)
        self._world_from_tracking = floor_from_world @ self._transform_pose(np.eye(4))
        return floor_from_world

    def occupancy(self) -> Occupancy:
        """Return the occupancy of the whole map, with every frame so far in it."""
        self._flush()
        return self._projector.project_map()

    def esdf(self) -> DistanceField:
        """Return the signed distance field on the grid of `occupancy`, with every frame so far in it."""
        return compute_esdf(self.occupancy())

    def mesh(self) -> Mesh:
        """Return the mesh of the whole map at the map's spacing, with every frame so far in it."""
        self._flush()
        return self._mesher.build_mesh()

    def query(self, text: str) -> list[Instance]:
        """Return the instances of `text` in the map, with every frame so far in it."""
        return self._get_index().find(text)

    def objects(self, verify: bool = False) -> list[MapObject]:
        """Return the map's objects, whose ids persist. `verify` names each from its image crops, which is slow."""
        return self._get_index().list_objects(verify)

    def save_snapshot(self, path: str | Path, metadata: Mapping[str, Any] | None = None) -> None:
        """Write the map and the state of this run to one file, atomically. Call it before `finish`.

        `load_map` opens the file as a map, and `load_snapshot` resumes from it. `metadata` is stored as JSON.
        """
        self._require_open("save_snapshot")
        scene_map = self.map
        snapshot = Snapshot(
            scene_map=scene_map,
            session=self._builder.session,
            next_frame_index=self.next_frame_index,
            slam_state=self._back_end.get_state() if isinstance(self._back_end, ResumableSlam) else {},
            alignment_state=self.slam.get_alignment_state() if isinstance(self.slam, MultiSessionSlam) else {},
            metadata=metadata or {},
        )
        write_snapshot(Path(path).expanduser(), snapshot)

    def load_snapshot(self, path: str | Path, recording: Iterable[Frame]) -> dict[str, Any]:
        """Resume the run that saved `path`, and return its metadata. Then `add` the frames from `next_frame_index` on.

        Args:
            path: A file of `save_snapshot`. This mapper must be new, and have the same arguments as the one that saved.
            recording: The same frames from the first on. If it is indexable, only those that the back end needs are
                read. A back end without `get_state` tracks all earlier frames again.
        """
        self._require_open("load_snapshot")
        if self.next_frame_index:
            raise UserError(f"load_snapshot needs a new Mapper, but this one is at frame {self.next_frame_index}.")
        snapshot = read_snapshot(Path(path), self.device)
        if bool(snapshot.alignment_state) != isinstance(self.slam, MultiSessionSlam):
            raise UserError(f"{path} was saved with another scene_map (map=) than this Mapper has.")
        self._set_map(snapshot.scene_map)
        self._builder.session = snapshot.session
        if isinstance(self._back_end, ResumableSlam):
            self._restore_slam_state(self._back_end, snapshot, recording)
        else:
            for frame in takewhile(lambda frame: frame.index < snapshot.next_frame_index, recording):
                track_frame(self.slam, frame)
            flush_slam(self.slam)
        self.next_frame_index = snapshot.next_frame_index
        return dict(snapshot.metadata)

    def _restore_slam_state(self, back_end: ResumableSlam, snapshot: Snapshot, recording: Iterable[Frame]) -> None:
        waiting_indices = set(snapshot.alignment_state.get("waiting_frame_indices", np.zeros(0, int)).tolist())
        indices = waiting_indices | set(snapshot.slam_state["frame_indices"].tolist())
        waiting_frames = {}

        def read_frames() -> Iterator[Frame]:
            for frame in _select_frames(recording, indices):
                if frame.index in waiting_indices:
                    waiting_frames[frame.index] = copy_frame(frame)
                yield frame

        frames = read_frames()
        back_end.set_state(snapshot.slam_state, frames)
        if isinstance(self.slam, MultiSessionSlam):
            deque(frames, maxlen=0)  # reads those that the back end did not need
            self.slam.set_alignment_state(snapshot.alignment_state, waiting_frames)

    def _get_index(self) -> MapIndex:
        scene_map = self.map
        self._index = self._index or MapIndex(scene_map, self.voxel_size)
        return self._index

    def _set_map(self, scene_map: SceneMap) -> None:
        language = self.semantics.language if self.semantics else None
        if language and scene_map.language and not language.is_compatible_with(scene_map.language):
            raise UserError("The saved map was made with other semantics. Continue it with the same, or with none.")
        scene_map.language = scene_map.language or language
        validate_extent = partial(grid_around, voxel_size=self.voxel_size)
        self._builder = MapBuilder(scene_map, self.semantics, self.update, self.novelty, self.device, validate_extent)
        self._projector = IncrementalProjector(scene_map, self.voxel_size, self._classes, self.rule, self.device)
        self._mesher = IncrementalMesher(scene_map, names=self._classes)
        self._index = None

    def _transform_pose(self, tracking_from_camera: np.ndarray) -> np.ndarray:
        if self._world_from_tracking is None:
            return tracking_from_camera
        return self._world_from_tracking @ tracking_from_camera

    def _stop_threads(self) -> None:
        self._is_closed = True
        try:
            self._map_thread.shutdown(cancel_futures=True)
            self._preparation_pool.shutdown(cancel_futures=True)
        finally:
            close_slam(self.slam)

    def _require_open(self, method_name: str) -> None:
        if self._is_closed:
            raise UserError(f"Mapper.{method_name}() was called after close().")

    def _flush(self) -> None:
        """Wait until every frame so far is tracked and in the map."""
        if not self._is_closed:
            for update in flush_slam(self.slam):
                self._submit_update(update)
            self._wait_for_updates(0)

    def _submit_update(self, update: SlamUpdate, maps_frames: bool = True) -> None:
        frames = [(frame, True) for frame in update.keyframes]
        if update.observations:
            frames = sorted(frames + [(frame, False) for frame in update.observations], key=lambda pair: pair[0].index)
        if update.restart:
            self._latest_pose = None
        if frames:
            latest_frame = frames[-1][0]
            pose = update.moved.get(latest_frame.index, latest_frame.world_from_camera)
            self._latest_pose = (latest_frame.index, np.array(pose))
        if self.read_only:
            return
        if not maps_frames:
            frames = []
            update = SlamUpdate(moved=update.moved, restart=update.restart)
        if not (frames or update.moved or update.restart):
            return
        futures = [
            self._preparation_pool.submit(Observation.from_frame, frame, self.pixels, self.max_depth, is_keyframe)
            for frame, is_keyframe in frames
        ]
        observations = _iterate_results(deque(futures))
        self._pending_updates.append(self._map_thread.submit(self._builder.apply_update, update, observations))

    def _wait_for_updates(self, max_pending_count: int) -> None:
        """Wait until at most `max_pending_count` updates are pending, and raise the error of any that failed."""
        pending = self._pending_updates
        while len(pending) > max_pending_count or (pending and pending[0].done()):
            error = pending[0].exception()  # an interrupt during this wait leaves the update in the queue
            pending.popleft()
            if error:
                wait([future for future in pending if not future.cancel()])  # they would fail in the same way
                pending.clear()
                raise error


def _iterate_results(futures: deque[Future[Observation]]) -> Iterator[Observation]:
    """Yield each future's result, and release it so that a long update does not hold them all."""
    while futures:
        yield futures.popleft().result()


def _select_frames(recording: Any, indices: set[int]) -> Iterator[Frame]:
    """Yield the frames with `indices` in ascending order, by random access if `recording` has it."""
    last_index = max(indices, default=-1)
    is_indexable = hasattr(recording, "__getitem__") and hasattr(recording, "__len__")
    if is_indexable and 0 <= last_index < len(recording) and recording[last_index].index == last_index:
        yield from (recording[index] for index in sorted(indices))
        return
    for frame in takewhile(lambda frame: frame.index <= last_index, recording):
        if frame.index in indices:
            yield frame
