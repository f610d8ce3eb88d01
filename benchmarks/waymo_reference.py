"""Waymo's own LET metrics, for `benchmarks.official_scores`. Run it with the Python of an environment that has
`waymo-open-dataset-tf-2-12-0`, whose pins conflict with scene4d's.

python benchmarks/waymo_reference.py BOXES.npz

The arrays `predicted` and `truth` have the columns x, y, z, length, width, height, yaw, label, score and frame.
It prints the metrics under scene4d's names, and the CPU seconds, as JSON.
"""

import json
import sys
import time

import numpy as np
from waymo_open_dataset.metrics.ops import py_metrics_ops
from waymo_open_dataset.protos import metrics_pb2

OBJECT_TYPES = {"vehicle": 1, "pedestrian": 2, "cyclist": 4}
RANGE_SUFFIXES = ("/0-30m", "/30-50m", "/over_50m")


def make_config():
    """Return the camera-only benchmark's settings, without its breakdown by camera."""
    return metrics_pb2.Config(
        breakdown_generator_ids=["OBJECT_TYPE", "RANGE"],
        difficulties=[{"levels": ["LEVEL_2"]}] * 2,
        matcher_type="TYPE_HUNGARIAN",
        iou_thresholds=[0, 0.5, 0.3, 0.3, 0.3],
        box_type="TYPE_3D",
        score_cutoffs=np.arange(101) * 0.01,
        let_metric_config={
            "enabled": True,
            "align_type": "TYPE_RANGE_ALIGNED",
            "longitudinal_tolerance_percentage": 0.1,
            "min_longitudinal_tolerance_meter": 0.5,
            "sensor_location": {"x": 1.43, "y": 0, "z": 2.18},
        },
    )


def main():
    arrays = np.load(sys.argv[1])
    arguments = {}
    for prefix, rows in ("prediction", arrays["predicted"]), ("ground_truth", arrays["truth"]):
        arguments[f"{prefix}_bbox"] = rows[:, :7].astype(np.float32)
        arguments[f"{prefix}_type"] = np.array(list(OBJECT_TYPES.values()), np.uint8)[rows[:, 7].astype(int)]
        arguments[f"{prefix}_frame_id"] = rows[:, 9].astype(np.int64)
    arguments["prediction_score"] = arrays["predicted"][:, 8].astype(np.float32)
    arguments["prediction_overlap_nlz"] = np.zeros(len(arrays["predicted"]), bool)
    arguments["ground_truth_difficulty"] = np.ones(len(arrays["truth"]), np.uint8)
    start_time = time.process_time()
    ap, aph, apl, *_ = py_metrics_ops.detection_metrics(**arguments, config=make_config().SerializeToString())
    seconds = time.process_time() - start_time
    metrics = {}
    for name, values in ("LET_AP", ap), ("LET_APH", aph), ("LET_APL", apl):
        for class_name, object_type in OBJECT_TYPES.items():  # four types, then three ranges for each
            indices = [object_type - 1, *range(3 * object_type + 1, 3 * object_type + 4)]
            for suffix, index in zip(("", *RANGE_SUFFIXES), indices, strict=True):
                metrics[f"detection/{name}/{class_name}{suffix}"] = float(values[index])
    print(json.dumps({"metrics": metrics, "seconds": seconds}))


if __name__ == "__main__":
    main()
