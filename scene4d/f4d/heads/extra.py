"""The base class of a head that a user adds to the model (see docs/guides/extending.md)."""

from collections.abc import Callable, Mapping

from jaxtyping import Float
from torch import Tensor, nn

from scene4d.datamodules.driving.source import LabelKind
from scene4d.io.driving import DrivingSample, LabelSpec


class ExtraHead(nn.Module):
    """A user's head, built as `Class(width, spec, **options)`.

    `width` is the encoder's channel count, written `d` below, and `spec` is the dataset's `LabelSpec`.
    """

    labels: tuple[LabelKind, ...] = ()  # the labels that `losses` and `scores` read from a batch

    def forward(
        self, tokens: Float[Tensor, "b t c tokens 2*d"], features: Float[Tensor, "b t c rows columns d"]
    ) -> Float[Tensor, "b ..."]:
        """Predict from the aggregator's last layer and the encoder's `features`.

        Each image's `tokens` are the rig head's, the ego head's, four registers, and then one per patch. Each is the
        concatenated output of the layer's two blocks.
        """
        raise NotImplementedError

    def losses(self, output: Tensor, batch: DrivingSample) -> dict[str, Float[Tensor, ""]]:
        """Return weighted float32 loss terms. Their sum must depend on every parameter of the head."""
        raise NotImplementedError

    def scores(self, output: Tensor, batch: DrivingSample) -> dict[str, Float[Tensor, ""]]:
        """Return the metrics of one validation window. The run reports their means over all windows."""
        return self.losses(output, batch)


ExtraHeads = Mapping[str, Callable[[int, LabelSpec], ExtraHead]]
