"""FreeOcc: an RGB or RGB-D stream to an open-vocabulary occupancy map, with no training."""

import importlib
from typing import Any

__all__ = ["Mapper", "Segmenter"]
_MODULE_BY_NAME = {"Mapper": "scene4d.freeocc.mapper", "Segmenter": "scene4d.freeocc.segmenter"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that a SLAM back end can be used without the rest."""
    if name in _MODULE_BY_NAME:
        return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
