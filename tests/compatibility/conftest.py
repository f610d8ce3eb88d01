import os
import shutil
import sys
import tarfile

import pytest

from tests.compatibility.commands import ARCHIVE, DIRECTORY


@pytest.fixture(scope="session")
def extracted_archive(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ccd6fef")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def fixtures(extracted_archive, tmp_path, monkeypatch):
    """A fresh copy of the stored files, as the working directory."""
    shutil.copytree(extracted_archive, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    # `--config-dir` extends both import paths. A sweep's jobs must import this checkout from any working directory.
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", os.fspath(DIRECTORY.parents[1]))
    return tmp_path
