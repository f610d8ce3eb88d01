"""The steps from a clip's images to one world frame: predict its windows, assemble them, and track objects."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path

from scene4d.f4d.clips.assembly import Assembler, RigTrajectory
from scene4d.f4d.clips.clip import ClipTimeline, PredictedClip
from scene4d.f4d.clips.factors import ClipFactors, find_suspect_loops, validate_position_priors
from scene4d.f4d.clips.predictor import ClipPredictor
from scene4d.f4d.clips.refinement.trajectory import refine_trajectory
from scene4d.f4d.clips.serialisation import PendingWindow
from scene4d.f4d.clips.store import StoredWindow
from scene4d.f4d.clips.window import WindowOptions
from scene4d.f4d.clips.window_cache import WindowCache
from scene4d.geometry.boxes import Boxes
from scene4d.tracking.tracker import MultiObjectTracker
from scene4d.utils.devices import has_spare_memory, make_side_stream_context
from scene4d.utils.threads import TaskQueue

logger = logging.getLogger(__name__)

_EXPORT_GPU_BYTES = 6 * 2**30  # an allowance for rendering and fusing one clip of the paper's size


def resolve_assembly_method(requested_method: str, options: WindowOptions) -> str:
    """Return the method that runs. Only the plain pose graph leaves reference and causal poses unchanged."""
    return "pose_graph" if options.poses == "reference" or options.causal else requested_method


class ClipBuilder:
    """Writes and assembles one clip's windows as they arrive. `predict_clip` describes the arguments."""

    def __init__(
        self,
        predictor: ClipPredictor,
        clip_index: int,
        tracker: MultiObjectTracker,
        assembly: str,
        motion_weight: float | None,
        factors: ClipFactors | None,
        on_window: Callable[[PredictedClip], None] | None,
        bundle_adjustment: bool,
    ) -> None:
        self.predictor = predictor
        self.clip_index = clip_index
        self.tracker = tracker
        self.factors = factors or ClipFactors()
        self.on_window = on_window
        self.bundle_adjustment = bundle_adjustment
        self._windows: list[StoredWindow] = []
        method = resolve_assembly_method(assembly, predictor.options)
        self._assembler = Assembler(
            method, lambda index, rows: self._windows[index].read_depth_maps(rows), motion_weight
        )

    def add_window(self, window: StoredWindow | PendingWindow) -> None:
        """Chain the clip's next window to the earlier ones, after writing it if it is new."""
        if isinstance(window, PendingWindow):
            window = window.write()
        self._windows.append(window)
        segment = self._assembler.add_window(window.read_poses())
        if self.on_window is not None:
            self.on_window(self._make_clip([window], segment))

    def finish(self) -> PredictedClip:
        """Optimise the trajectory of all windows, and track the detections along it."""
        chained = self._assembler.get_chained_trajectory()
        loops = self.factors.loop_edges
        if loops is not None and (indices := find_suspect_loops(loops, chained.world_from_camera[:, 0])):
            logger.warning(
                "The loops %s (counted from 0) of %s in factors_file contradict the predicted path by more than drift "
                "explains. A false loop bends the whole trajectory.",
                indices,
                self.predictor.source.clips[self.clip_index].name,
            )
        if (priors := self.factors.position_priors) is not None:
            validate_position_priors(priors, chained.times[:, 0], chained.world_from_camera[:, 0, :3, 3])
        trajectory = self._assembler.finish(loops, priors)
        if self.bundle_adjustment:
            image_size = self.predictor.model.architecture.image_size
            trajectory = refine_trajectory(
                trajectory, self._windows, self.predictor.source, self.clip_index, image_size
            )
        clip = self._make_clip(self._windows, trajectory)
        clip.stitch_fallback_count = self._assembler.stitch_fallback_count
        if clip.has_output("boxes"):
            detections = [clip.read_world_detections(index, self.tracker.min_score) for index in range(len(clip))]
            vehicle_positions = clip.timeline.world_from_vehicle[:, :3, 3]
            clip.tracks = self.tracker(clip.timeline.label_times.tolist(), detections, vehicle_positions)
        return clip

    def _make_clip(self, windows: list[StoredWindow], trajectory: RigTrajectory) -> PredictedClip:
        source = self.predictor.source
        source_clip = source.clips[self.clip_index]
        return PredictedClip(
            name=source_clip.name,
            start_us=int(source_clip.times_us[self.predictor.options.select_frames(source_clip)[0]]),
            camera_names=source.get_camera_names(self.clip_index),
            spec=self.predictor.model.spec,
            windows=windows,
            timeline=ClipTimeline.from_windows(windows, trajectory),
            tracks=[Boxes.empty()] * len(trajectory.times),
        )


def predict_clip(
    predictor: ClipPredictor,
    clip_index: int,
    windows_directory: Path,
    tracker: MultiObjectTracker,
    assembly: str = "pose_graph_motion",
    motion_weight: float | None = None,
    factors: ClipFactors | None = None,
    on_window: Callable[[PredictedClip], None] | None = None,
    bundle_adjustment: bool = False,
) -> PredictedClip:
    """Predict one clip of the predictor's source.

    Args:
        predictor: The model and the source.
        clip_index: Index into the source's clips.
        windows_directory: Where this clip's windows are stored. Those that exist are reused without a check;
            `WindowCache.claim_clip` makes it.
        tracker: Links the detections along the assembled trajectory.
        assembly: One of `ASSEMBLY_METHODS`.
        motion_weight: Of the motion prior; None estimates it.
        factors: Loop closures and GNSS fixes for the pose graph.
        on_window: Called with each window's new timestamps as they arrive, chained to the earlier ones and untracked.
        bundle_adjustment: Whether to refine the assembled trajectory on feature tracks.
    """
    builder = ClipBuilder(
        predictor, clip_index, tracker, assembly, motion_weight, factors, on_window, bundle_adjustment
    )
    for window in predictor.predict_windows(clip_index, windows_directory):
        builder.add_window(window)
    return builder.finish()


def predict_clips(
    predictor: ClipPredictor,
    windows_directories: Mapping[int, Path],
    cache: WindowCache,
    make_builder: Callable[[int], ClipBuilder],
    on_clip: Callable[[int, PredictedClip], None],
) -> None:
    """Predict several clips without letting the model wait: one thread writes windows, and one finishes clips.

    Args:
        predictor: The model and the source.
        windows_directories: By clip index. The indices increase, so that processes lock clips in the same order.
        cache: Checks and locks each of those directories until its windows are written.
        make_builder: Returns the builder for a clip index.
        on_clip: Called with each clip's index and result, in order, on the finishing thread.
    """
    device = predictor.device
    use_side_stream = make_side_stream_context(device)

    def finish_clip(builder: ClipBuilder) -> None:
        with use_side_stream():
            on_clip(builder.clip_index, builder.finish())

    open_claims: deque[tuple[ExitStack, Future[None]]] = deque()
    with ExitStack() as claims, TaskQueue(1) as finisher, TaskQueue(2) as writer:
        for (clip_index, directory), next_clip in itertools.pairwise([*windows_directories.items(), None]):  # type: ignore[misc]
            claim = claims.enter_context(ExitStack())
            claim.enter_context(cache.claim_clip(clip_index, directory))
            builder = make_builder(clip_index)
            for window in predictor.predict_windows(clip_index, directory, next_clip):
                writer.submit(builder.add_window, window)
                while open_claims and open_claims[0][1].done():
                    open_claims.popleft()[0].close()
            open_claims.append((claim, writer.submit(finisher.submit, finish_clip, builder)))
            if not has_spare_memory(device, _EXPORT_GPU_BYTES):
                writer.wait()
                finisher.wait()
