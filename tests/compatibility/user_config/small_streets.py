"""Generated streets with a small occupancy grid and box attributes, so that every loss term is cheap and non-zero."""

import dataclasses

import torch

from scene4d.datamodules.generated.street import Streets


class SmallStreets(Streets):
    spec = dataclasses.replace(
        Streets.spec,
        grid=dataclasses.replace(Streets.spec.grid, origin=(-4.4, -3.6, -0.6), shape=(22, 18, 12)),
        attributes=("moving", "parked"),
        class_attributes=((0, 1), (0, 1), ()),
    )

    def load(self, *arguments, **keywords):
        sample = super().load(*arguments, **keywords)
        if sample.occupancy is not None:
            sample.occupancy = sample.occupancy[:, 53:75, 55:73]
        if sample.boxes is not None:
            sample.boxes.attribute = torch.where(sample.boxes.label == 0, 1, -1)
        return sample
