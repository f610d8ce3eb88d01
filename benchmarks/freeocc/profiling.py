"""A profile of a mapping run by stage, with each stage's wall time and its own thread's CPU time."""

import pkgutil
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

STAGES = {  # the functions to time, by the module under `scene4d` in which they are looked up
    "datamodules.indoor.recording_reader": "Recording.__getitem__",
    "freeocc.slam.frame_pyramid": "FramePyramid.from_frame",
    "freeocc.slam.system": "KeyframeSlam._process_frame KeyframeSlam.finish run_bundle_adjustment "
    "compute_stereo_depths",
    "freeocc.slam.tracker": "CameraTracker._track_from CameraTracker._start_submap",
    "freeocc.slam.keyframes": "SlamKeyframe.from_frame SlamKeyframe.connect_to_neighbourhood",
    "freeocc.slam.keyframe_graph": "run_bundle_adjustment optimise_pose_graph KeyframeGraph.detect_loops "
    "KeyframeGraph.relocalise",
    "freeocc.slam.place_recognition": "SiftFeatures.detect",
    "freeocc.mapper": "Mapper.finish Mapper.occupancy",
    "freeocc.mapping.observations": "Observation.from_frame",
    "freeocc.mapping.map_builder": "MapBuilder.apply_update MapBuilder._segment_keyframe clear_vacated_space "
    "remove_outliers remove_moving_objects cull_keyframes",
    "freeocc.mapping.keyframe_selection": "MapKeyframeSelector.select_keyframe",
    "freeocc.mapping.scene_map": "SceneMap.add_keyframe SceneMap.add_segments SceneMap.merge_and_refill "
    "SceneMap.merge_duplicates SceneMap.get_world_gaussians SceneMap.extent SceneMap.compute_similarities",
    "freeocc.mapping.gaussian_optimiser": "AnchoredUpdate.optimise_gaussians",
    "freeocc.semantics.encoders": "PatchEncoder.encode_windows DinoEncoder.__call__",
    "freeocc.semantics.pooled": "compute_superpixels",
    "freeocc.semantics.trident": "Trident._encode_with_sam Trident._refine_segments Trident._predict_masks",
    "freeocc.projection.projector": "project_gaussians carve_free_space",
}
_MIN_REPORTED_SECONDS = 0.005


@contextmanager
def profile_stages(stages=STAGES):
    """Print each stage's call count, wall time and thread CPU time. The difference of the two is time spent waiting."""
    totals = defaultdict(lambda: [0, 0.0, 0.0])  # by call stack
    thread_state = threading.local()
    lock = threading.Lock()

    def wrap_with_timer(name, function):
        def call_timed(*args, **kwargs):
            outer_stack = getattr(thread_state, "stack", ())
            thread_state.stack = (*outer_stack, name)
            wall_start = time.perf_counter()
            cpu_start = time.thread_time()
            try:
                return function(*args, **kwargs)
            finally:
                with lock:
                    row = totals[thread_state.stack]
                    row[0] += 1
                    row[1] += time.perf_counter() - wall_start
                    row[2] += time.thread_time() - cpu_start
                thread_state.stack = outer_stack

        return call_timed

    with ExitStack() as patches:
        for module, names in stages.items():
            for name in names.split():
                class_name, _, attribute = name.rpartition(".")
                owner = pkgutil.resolve_name(f"scene4d.{module}:{class_name}")
                wrapper = wrap_with_timer(name, getattr(owner, attribute))
                is_bound = isinstance(vars(owner)[attribute], classmethod)
                patches.enter_context(patch.object(owner, attribute, staticmethod(wrapper) if is_bound else wrapper))
        yield
    print(f"  {'stage':40} calls  wall ms   CPU ms")
    for stack, (call_count, wall_seconds, cpu_seconds) in sorted(totals.items()):
        if wall_seconds > _MIN_REPORTED_SECONDS:
            print(
                f"{'  ' * len(stack) + stack[-1]:42}{call_count:6} {1e3 * wall_seconds:8.0f} {1e3 * cpu_seconds:8.0f}"
            )
