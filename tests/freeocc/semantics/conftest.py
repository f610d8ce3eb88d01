import pytest

from tests.support.rooms import write_tiny_models


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The directories of tiny random networks, by the keys clip, siglip, dino and sam."""
    directory = write_tiny_models(tmp_path_factory.mktemp("models"))
    return {path.name: str(path) for path in directory.iterdir()}
