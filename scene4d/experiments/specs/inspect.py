"""The config of `scene4d inspect`."""

from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from scene4d.experiments.specs.base import CommandConfig, MissingKeyError, Node, UserPath
from scene4d.experiments.specs.recording import RecordingSettings
from scene4d.utils.errors import UserError

INSPECTION_FILE = "inspection.json"
OVERLAY_DIRECTORY = "overlays"


class InspectConfig(CommandConfig, RecordingSettings):
    ALWAYS_RERUNS: ClassVar[bool] = True
    RESUMABLE_KEYS: ClassVar[tuple[str, ...]] = ("samples", *RecordingSettings.model_fields)

    input: str | None
    data: Node | None = None
    out: UserPath | None
    samples: Annotated[int, Field(ge=1, le=100)]

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if self.input is None and self.data is None:
            raise MissingKeyError("Set input= to a recording or a dataset, or choose data= and set data.root=.")
        if self.input is not None and self.data is not None:
            raise UserError(f"Set input={self.input} or data=, not both. With data=, the directory is data.root=.")
        if self.data and self.data.get("domain") == "indoor":
            raise UserError("For an indoor benchmark, set input= to the directory of one scene instead of data=.")
        return self

    def get_outputs(self) -> tuple[str, ...]:
        return (INSPECTION_FILE, OVERLAY_DIRECTORY, "report.html")

    def get_inputs(self) -> dict[str, Path]:
        """Return none: the command is run again after its input was corrected, and reuses nothing."""
        return {}

    def get_unused_keys(self) -> dict[str, str]:
        return dict.fromkeys(RecordingSettings.model_fields, "with data=") if self.data else {}
