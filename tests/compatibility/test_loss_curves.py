"""Training from seed 0 follows the loss curves of ccd6fef, term by term."""

import numpy as np
import pytest

from tests.compatibility import commands

GOLDEN_CURVES = commands.read_json(commands.DIRECTORY / "loss_curves.json")
# The first step differs between machines only by the order of float32 sums. Adam then amplifies that rounding.
FIRST_STEP_TOLERANCE = 2e-5
LATER_STEP_TOLERANCE = 2e-4


@pytest.mark.parametrize("name", commands.LOSS_CURVES)
def test_training_follows_golden_loss_curve(fixtures, name):
    with commands.use_seeded_vgg():
        commands.run_command(*commands.LOSS_CURVES[name], f"out={fixtures / 'run'}")

    curves = commands.read_loss_curves("run")
    assert curves.keys() == GOLDEN_CURVES[name].keys()
    for term, expected in GOLDEN_CURVES[name].items():
        np.testing.assert_allclose(curves[term], expected, rtol=LATER_STEP_TOLERANCE, atol=1e-8, err_msg=term)
        if name != "stages":  # there, the first step of a Gaussian term follows earlier updates
            np.testing.assert_allclose(curves[term][0], expected[0], rtol=FIRST_STEP_TOLERANCE, atol=1e-8, err_msg=term)
