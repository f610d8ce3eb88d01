"""The viewer of a map while it is being built."""

import math
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from scene4d.freeocc.mapper import Mapper
from scene4d.report.viewer.canvas import DEFAULT_BUDGET
from scene4d.report.viewer.map_snapshot import MapSnapshot, project_surfaces
from scene4d.report.viewer.maps import MapViewer

_LIVE_BUDGET = DEFAULT_BUDGET // 4
_MIN_UPDATE_INTERVAL_S = 1.0
_IDLE_RATIO = 9  # times the duration of the last update, so that the viewer works for a tenth of the time


class LiveView:
    """Serves snapshots of the mapper's map while a page is open. `view` is True or a port; None or False disable it."""

    def __init__(
        self, view: bool | int | None, mapper: Mapper, voxel_size: float = 0.08, classes: Sequence[str] | None = None
    ) -> None:
        self.mapper = mapper
        self.voxel_size = voxel_size
        self.classes = None if classes is None else list(classes)
        self.viewer: MapViewer | None = None
        self._next_update_time = 0.0
        if view is not None and view is not False:
            self.viewer = MapViewer("scene4d map", None if view is True else view, _LIVE_BUDGET)
            print(f"Viewer: {self.viewer.url}", flush=True)

    def update(self) -> None:
        """If an update is due, copy the map and draw it on another thread. The mapping loop calls it between frames."""
        if self.viewer is None or time.monotonic() < self._next_update_time or not self.viewer.server.get_clients():
            return
        live_map = self.mapper.map  # waits for work that the mapper has to do anyway
        if not live_map.keyframes:
            return
        start_time = time.monotonic()
        self._next_update_time = math.inf
        map_copy = live_map.copy()
        positions = np.array([pose[:3, 3] for _, pose in sorted(self.mapper.trajectory().items())]).reshape(-1, 3)
        load_occupancy = partial(project_surfaces, map_copy, self.voxel_size, self.classes, self.mapper.device)

        def schedule_next_update(_: object) -> None:
            now = time.monotonic()
            self._next_update_time = now + max(_MIN_UPDATE_INTERVAL_S, _IDLE_RATIO * (now - start_time))

        if redraw := self.viewer.show_snapshot(MapSnapshot(map_copy, positions, load_occupancy, is_live=True)):
            redraw.add_done_callback(schedule_next_update)

    def serve_saved_map(self, run_directory: Path) -> None:
        """Show the map saved in `run_directory` until Ctrl-C."""
        if self.viewer is not None:
            self.viewer.canvas.budget = DEFAULT_BUDGET
            self.viewer.show_snapshot(MapSnapshot.open(run_directory, self.mapper.device))
            self.viewer.serve_forever()

    def close(self) -> None:
        """Stop the server, if there is one."""
        if self.viewer is not None:
            self.viewer.close()
