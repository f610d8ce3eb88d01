"""Inference over a clip, window by window. A thread loads the next window while the model runs."""

import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from scene4d.datamodules.driving.source import DrivingSource, LabelKind
from scene4d.f4d.causal import CausalStream
from scene4d.f4d.clips.serialisation import PendingWindow, WindowLayout, serialise_window
from scene4d.f4d.clips.store import StoredWindow, get_window_path
from scene4d.f4d.clips.window import WindowOptions, subsample_by_interval
from scene4d.f4d.evaluation import select_scorable_tasks
from scene4d.f4d.model import Foundation4D
from scene4d.f4d.prediction import Prediction
from scene4d.io.driving import DrivingSample
from scene4d.metrics.depth import DepthMetric
from scene4d.metrics.occupancy import OccupancyMetric
from scene4d.utils.errors import UserError

logger = logging.getLogger(__name__)


class ClipPredictor:
    """Runs `model`, on its device, over the clips of `source`. The model sees no labels."""

    def __init__(self, model: Foundation4D, source: DrivingSource, options: WindowOptions) -> None:
        if "geo" not in model.tasks and options.poses == "predicted":
            raise UserError("This checkpoint has no geometry head, so it predicts no poses. Set poses=reference.")
        self.model = model
        self.source = source
        self.options = options
        self.label_kinds: list[LabelKind] = []
        scored_tasks = select_scorable_tasks(model, source.spec) if options.score else []
        if "geo" in scored_tasks:
            self.label_kinds.append("depth")
        if "occ" in scored_tasks:
            self.label_kinds.append("occupancy")
        self._loader = ThreadPoolExecutor(1)
        self._prefetched: dict[tuple[int, range], Future[DrivingSample]] = {}

    @property
    def device(self) -> torch.device:
        """The device of the model."""
        return next(self.model.parameters()).device

    @property
    def uses_bfloat16(self) -> bool:
        """Whether the model runs under bfloat16 autocast."""
        return self.device.type == "cuda" and torch.cuda.is_bf16_supported(False)

    def find_missing_windows(self, clip_index: int, directory: Path) -> list[range]:
        """Return the clip's windows that its `directory` lacks, as indices into its selected frames."""
        spans = self.options.plan_windows(self.source.clips[clip_index])
        return [span for index, span in enumerate(spans) if not get_window_path(directory, index).exists()]

    def prefetch_clip(self, clip_index: int, directory: Path) -> None:
        """Start loading the first window that `predict_windows` will need for the clip."""
        for span in self.find_missing_windows(clip_index, directory)[:1]:
            self._prefetch_window(clip_index, span)

    def predict_windows(
        self, clip_index: int, directory: Path, next_clip: tuple[int, Path] | None = None
    ) -> Iterator[StoredWindow | PendingWindow]:
        """Yield each window: as stored if `directory` holds it, and else newly predicted, for the caller to write.

        `next_clip` holds the first two arguments of the next call, whose first window is loaded during this one's last.
        """
        layouts = self._make_layouts(clip_index)
        missing_spans = self.find_missing_windows(clip_index, directory)
        self._prefetched = {
            key: future for key, future in self._prefetched.items() if key[0] == clip_index and key[1] in missing_spans
        }
        runner = None
        for index, (span, layout) in enumerate(layouts.items()):
            path = get_window_path(directory, index)
            if span not in missing_spans:
                runner = None
                yield StoredWindow(path)
                continue
            missing_spans.remove(span)
            runner = runner or self._make_runner(clip_index, span.start)
            sample = self._take_sample(clip_index, span)
            if missing_spans:
                self._prefetch_window(clip_index, missing_spans[0])
            elif next_clip is not None:
                self.prefetch_clip(*next_clip)
            next_overlap = max(span.stop - missing_spans[0].start, 0) if missing_spans else 0
            window = self._predict_window(runner, sample, path, layout, next_overlap)
            del sample
            yield window

    def _make_layouts(self, clip_index: int) -> dict[range, WindowLayout]:
        clip = self.source.clips[clip_index]
        times_us = clip.times_us[self.options.select_frames(clip)]
        times = torch.from_numpy((times_us - times_us[0]) / 1e6)
        gaussian_indices = set(subsample_by_interval(times.tolist(), self.options.gaussian_interval))
        layouts = {}
        previous_stop = 0
        for span in self.options.plan_windows(clip):
            new_rows = range(previous_stop - span.start, len(span))
            gaussian_rows = [row for row in new_rows if span[row] in gaussian_indices]
            layouts[span] = WindowLayout(span.start, times[span.start : span.stop], new_rows, gaussian_rows)
            previous_stop = span.stop
        return layouts

    def _prefetch_window(self, clip_index: int, span: range) -> None:
        if (clip_index, span) not in self._prefetched:
            self._prefetched[clip_index, span] = self._loader.submit(self._load, clip_index, span, self.label_kinds)

    def _take_sample(self, clip_index: int, span: range) -> DrivingSample:
        self._prefetch_window(clip_index, span)
        return self._prefetched.pop((clip_index, span)).result()

    def _load(self, clip_index: int, span: range, label_kinds: Sequence[LabelKind]) -> DrivingSample:
        frames = self.options.select_frames(self.source.clips[clip_index])[span.start : span.stop]
        return self.source.load(clip_index, frames, self.model.architecture.image_size, label_kinds)

    def _make_runner(self, clip_index: int, start: int) -> "CausalStream | _WindowRunner":
        """Return what predicts consecutive windows, the first of which begins at the clip's timestamp `start`."""
        options = self.options
        if not options.causal:
            return _WindowRunner(self.model, options)
        stream = CausalStream(self.model, options.window, poses=options.poses, rig=options.rig)
        if context_span := range(max(start - options.window + 1, 0), start):
            context = self._loader.submit(self._load, clip_index, context_span, ()).result()
            with torch.inference_mode(), self._enable_autocast():
                stream.add_context(context.to(self.device))
        return stream

    @torch.inference_mode()
    def _predict_window(
        self,
        runner: "CausalStream | _WindowRunner",
        sample: DrivingSample,
        path: Path,
        layout: WindowLayout,
        next_overlap: int,
    ) -> PendingWindow:
        start_time = time.perf_counter()
        inputs = sample.remove_labels(self.options.poses == "reference").to(self.device)
        with self._enable_autocast():
            if isinstance(runner, CausalStream):
                prediction = runner.predict(inputs)
            else:
                prediction = runner.predict(inputs, next_overlap)
        scoring_state = self._serialise_scoring_state(sample, prediction, layout.new_rows)
        window = serialise_window(path, layout, inputs, prediction, scoring_state)
        logger.debug("Predicted %s in %.2f s.", path, time.perf_counter() - start_time)
        return window

    def _enable_autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.uses_bfloat16)

    def _serialise_scoring_state(
        self, sample: DrivingSample, prediction: Prediction, new_rows: range
    ) -> dict[str, Tensor]:
        """Return the reference poses and the metrics' sums, so that a resumed run need not read the labels again."""
        tensors = {}
        if sample.world_from_camera is not None and sample.global_from_world is not None:
            tensors["true_poses"] = sample.global_from_world @ sample.world_from_camera.double()
        if prediction.dense and sample.depth is not None:
            depth_metric = DepthMetric()
            rows = slice(new_rows.start, None)
            depth_metric.update(0, prediction.dense.depth[rows], sample.depth[rows].to(self.device))
            if depth_metric.state:
                tensors["sums.depth"] = torch.from_numpy(depth_metric.state[0])
        if "occupancy" in self.label_kinds and prediction.occupancy and sample.occupancy is not None:
            assert prediction.occupancy.labels is not None
            occupancy_metric = OccupancyMetric(self.model.spec.occupancy_classes, self.model.spec.grid)
            for row in new_rows:
                occupancy_metric.update(prediction.occupancy.labels[row], sample.occupancy[row].to(self.device))
            if occupancy_metric.state:
                tensors["sums.confusion"] = torch.from_numpy(occupancy_metric.state["confusion"])
        return tensors


class _WindowRunner:
    """Predicts consecutive windows, and encodes the timestamps that two of them share only once."""

    def __init__(self, model: Foundation4D, options: WindowOptions) -> None:
        self.model = model
        self.options = options
        self._overlap_features: Tensor | None = None

    def predict(self, inputs: DrivingSample, next_overlap: int) -> Prediction:
        """Predict an unbatched window, whose last `next_overlap` timestamps begin the next one."""
        batch = inputs[None]
        if self._overlap_features is None:
            features = self.model.encode(batch.images)
        else:
            new_images = batch.images[:, self._overlap_features.shape[1] :]
            features = torch.cat([self._overlap_features, self.model.encode(new_images)], 1)
            self._overlap_features = None
        prediction = self.model(batch, features, poses=self.options.poses, rig=self.options.rig)[0]
        self._overlap_features = features[:, -next_overlap:].clone() if next_overlap else None
        return prediction
