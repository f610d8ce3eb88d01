"""Converting the `config.yaml` of a run that release 0.1.0 wrote."""

import copy
from typing import Any

from scene4d.experiments.specs.base import get_config_class

MOVED_TARGETS = {
    "scene4d.f4d.tracking.tracker.Tracker": "scene4d.tracking.tracker.MultiObjectTracker",
    "scene4d.freeocc.update.AnchoredUpdate": "scene4d.freeocc.mapping.gaussian_optimiser.AnchoredUpdate",
}


def migrate_config(stored: dict[str, Any]) -> dict[str, Any]:
    """Return `stored` with today's `_target_` paths and keys. Keys that have been added since stay absent."""
    config_class = get_config_class(stored["verb"])
    config = config_class.migrate_config(_migrate_targets(copy.deepcopy(stored)))
    # Release 0.1.0 stored any `+key=value`, although nothing read it.
    return {key: value for key, value in config.items() if config_class.has_key(key)}


def _migrate_targets(node: Any) -> Any:
    if isinstance(node, list):
        return [_migrate_targets(item) for item in node]
    if not isinstance(node, dict):
        return node
    migrated = {key: _migrate_targets(value) for key, value in node.items()}
    if isinstance(target := migrated.get("_target_"), str):
        migrated["_target_"] = MOVED_TARGETS.get(target, target)
    return migrated
