"""One generated street, predicted by a model that returns the ground truth."""

import pytest

from scene4d.datamodules.generated.street import Streets
from scene4d.f4d.clips.pipeline import predict_clip
from scene4d.f4d.clips.predictor import ClipPredictor, WindowOptions
from scene4d.tracking.tracker import MultiObjectTracker
from tests.support.oracle import OracleModel


@pytest.fixture(scope="session")
def street():
    return Streets("val", val_scenes=1, frames=14)


@pytest.fixture(scope="session")
def ground_truth(street):
    return street.load(0, range(14), (56, 112))


@pytest.fixture(scope="session")
def predict_street(street):
    def predict(windows_directory, model=None, **options):
        window_options = WindowOptions(window=6, overlap=2, gaussian_interval=0.35)
        predictor = ClipPredictor(model or OracleModel(street), street, window_options)
        return predict_clip(predictor, 0, windows_directory, MultiObjectTracker(), **options)

    return predict


@pytest.fixture(scope="session")
def clip(predict_street, tmp_path_factory):
    return predict_street(tmp_path_factory.mktemp("windows"))
