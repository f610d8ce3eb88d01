import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

REPOSITORY = Path(__file__).resolve().parents[1]


@pytest.fixture(scope="module")
def generator():
    return SimpleNamespace(**runpy.run_path(str(REPOSITORY / "docs/generate_api_reference.py")))


def test_committed_pages_are_current(generator):
    pages = generator.render_pages()
    assert set(pages) == {generator.INDEX_PATH, *generator.PAGE_DIRECTORY.iterdir()}
    stale_names = [path.name for path, page in pages.items() if path.read_text(encoding="utf-8") != page]
    assert not stale_names, "Run: python docs/generate_api_reference.py"


def test_pages_have_signatures_fields_and_arguments_but_no_private_names(generator):
    page = "".join(generator.render_pages().values())
    assert "Camera.pinhole(fx: float, fy: float, cx: float, cy: float, width: int, height: int) -> Self" in page
    assert "    voxel_size: float  # metres\n" in page
    assert "\n- `positions`: (row, column) of each token of an image.\n" in page
    assert "_compute_max_squared_radius" not in page
