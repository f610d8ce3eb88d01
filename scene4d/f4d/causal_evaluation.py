"""Validation in which no timestamp is predicted from a later frame."""

from scene4d.datamodules.driving.source import DrivingSource
from scene4d.f4d.causal import CausalStream
from scene4d.f4d.evaluation import EvaluationConfig, Evaluator
from scene4d.f4d.model import Foundation4D
from scene4d.f4d.prediction import Prediction
from scene4d.f4d.training_data import TrainingData
from scene4d.io.driving import DrivingSample


class CausalEvaluator(Evaluator):
    """Predicts each scored timestamp from the `window_length` timestamps that end with it.

    Consecutive batches must overlap by `window_length` timestamps, which gives the scored ones their context.
    """

    def __init__(
        self, source: DrivingSource, config: EvaluationConfig, training_data: TrainingData, window_length: int
    ) -> None:
        super().__init__(source, config, training_data)
        self.window_length = window_length

    def predict(self, model: Foundation4D, batch: DrivingSample, tasks: list[str]) -> tuple[DrivingSample, Prediction]:
        """Return the batch without its context and without held-out frames before its end, and the prediction."""
        window = batch[0]
        assert window.scored is not None
        rows = list(range(len(window.frames)))
        first_row = max(int((~window.scored).sum()) - 1, 0)  # one unscored pose links the batch to the previous one
        stream = CausalStream(model, self.window_length, tasks, self.config.poses, self.config.rig)
        if context_rows := rows[max(first_row - self.window_length + 1, 0) : first_row]:
            stream.add_context(window.select_timestamps(context_rows))
        window = window.select_timestamps(rows[first_row:])
        if window.held_out is not None:
            later_rows = (window.held_out.frames > window.frames[-1]).nonzero()[:, 0].tolist()
            window.held_out = window.held_out.select_timestamps(later_rows) if later_rows else None
        return window[None], stream.predict(window)[None]
