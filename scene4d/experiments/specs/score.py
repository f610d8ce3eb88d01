"""The config of `scene4d score`."""

import itertools
from typing import Annotated, Self

from pydantic import AllowInfNan, Field, NonNegativeInt, field_validator, model_validator

from scene4d.experiments.specs.base import CommandConfig, Node, UserPath
from scene4d.utils.validation import Schema


class WaymoSubmissionConfig(Schema):
    """The fields of Waymo's `Submission` message that describe the method."""

    account_name: str | None = None
    method_name: str | None = None
    authors: list[str] = Field(default=[])
    affiliation: str | None = None
    description: str | None = None
    method_link: str | None = None
    past_frames: NonNegativeInt | None = None
    future_frames: NonNegativeInt | None = None

    @model_validator(mode="after")
    def _validate_required_fields(self) -> Self:
        required_values = self.account_name, self.method_name, self.past_frames, self.future_frames
        if self.model_dump(exclude_defaults=True) and any(value in (None, "") for value in required_values):
            raise ValueError("needs account_name, method_name, past_frames and future_frames")
        return self


class ScoreConfig(CommandConfig):
    out: UserPath | None
    data: Node
    results: UserPath
    subset: bool
    ranges: list[Annotated[float, AllowInfNan()]]
    waymo_submission: WaymoSubmissionConfig = WaymoSubmissionConfig()

    @field_validator("ranges")
    @classmethod
    def _validate_order(cls, edges: list[float]) -> list[float]:
        if not all(near < far for near, far in itertools.pairwise(edges)):
            raise ValueError("must be increasing distances, such as [0,30,60]")
        return edges

    def get_outputs(self) -> tuple[str, ...]:
        return "metrics.json", "report.html", "waymo_submission.tar.gz"
