"""Answers to text queries: python -m benchmarks.queries recording DIRECTORY MAP | images DIRECTORY | rooms

recording: DIRECTORY is one of the recordings in freeocc/query_labels.yaml, and MAP its map with slam=given.
images: DIRECTORY holds images/, labels/ and classes.txt. Each image is mapped alone, as a plane, and asked for every
    class. Every second image, starting with the first, is the tuning split.
rooms: generated rooms, with their true labels and with the default semantics.
"""

import itertools
import sys
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np
import yaml

from benchmarks.segmentation import iterate_labelled_images
from scene4d.datamodules.generated import raycast
from scene4d.datamodules.generated.room import CLASSES, Room
from scene4d.datamodules.indoor.recordings import open_recording
from scene4d.freeocc import Mapper
from scene4d.freeocc.mapping.gaussian_optimiser import AnchoredUpdate
from scene4d.freeocc.query import MapIndex
from scene4d.freeocc.semantics.pooled import PooledSemantics
from scene4d.freeocc.semantics.saved import LabelImages
from scene4d.freeocc.slam.given import GivenPoses
from scene4d.freeocc.storage import load_map
from scene4d.geometry.cameras import Camera
from scene4d.geometry.se3 import transform_points
from scene4d.io.class_list import read_class_names
from scene4d.io.indoor import Frame

LABELS_PATH = Path(__file__).parent / "freeocc/query_labels.yaml"
SPLITS = ("tuning", "held out")
IMAGE_DEPTH = 2.5  # metres
MIN_PRESENT_FRACTION = 0.01  # of an image's pixels; a class with fewer counts as neither present nor absent
MIN_HIT_FRACTION = 0.3  # of an answer's points, which must lie on the class


class Tally:
    """The texts that passed and failed each test, by split."""

    def __init__(self):
        self.outcomes = defaultdict(list)

    def add(self, split, test, text, has_passed):
        self.outcomes[split, test].append((text, bool(has_passed)))

    def print_results(self, splits=None):
        for (split, test), outcomes in sorted(self.outcomes.items()):
            failures = [text for text, has_passed in outcomes if not has_passed]
            if splits is None or split in splits:
                count = len(outcomes) - len(failures)
                print(f"{split}, {test}: {count} of {len(outcomes)} ({count / len(outcomes):.0%}); wrong: {failures}")


def read_labels():
    return yaml.safe_load(LABELS_PATH.read_text(encoding="utf-8"))


def locate_instances(directory):
    """Return, for each labelled object of a recording, its instances as rows of x, y, z and radius."""
    recording = open_recording(directory)

    def locate_instance(frame_index, column, row, radius):
        frame = recording[frame_index]
        rows, columns = frame.depth.nonzero()
        nearest = np.hypot(rows - row, columns - column).argsort()[:50]  # dark surfaces have no depth
        depth = np.median(frame.depth[rows[nearest], columns[nearest]])
        point = frame.camera.compute_rays().numpy()[row, column] * depth
        return [*transform_points(frame.world_from_camera, point[None])[0], radius]

    objects = read_labels()[directory.name]["objects"]
    return {name: np.array([locate_instance(*row) for row in entry["instances"]]) for name, entry in objects.items()}


def is_first_hit_right(instances, spheres):
    return bool(instances) and (np.linalg.norm(spheres[:, :3] - instances[0].position, axis=1) <= spheres[:, 3]).any()


def score_recording(tally, name, spheres, find, splits=SPLITS):
    """Score the function `find` on the queries of the recording `name`."""
    labels = read_labels()
    scene = labels[name]

    def select_entries(entries):
        return [(SPLITS[index % 2], entry) for index, entry in enumerate(entries) if SPLITS[index % 2] in splits]

    for split, (object_name, entry) in select_entries(scene["objects"].items()):
        answers = {text: find(text) for text in entry.get("nouns", []) + entry.get("attributes", [])}
        for text, instances in answers.items():
            kind = "nouns" if text in entry.get("nouns", []) else "attributes"
            tally.add(split, f"first hit, {kind}", text, is_first_hit_right(instances, spheres[object_name]))
        if "count" in entry:
            text, instances = next(iter(answers.items()))
            is_right = np.min(entry["count"]) <= len(instances) <= np.max(entry["count"])
            tally.add(split, "instance count", f"{text}: {len(instances)}", is_right)
    for kind in ("functions", "relations"):
        for split, (text, *object_names) in select_entries(scene[kind]):
            expected = np.concatenate([spheres[object_name] for object_name in object_names])
            tally.add(split, f"first hit, {kind}", text, is_first_hit_right(find(text), expected))
    for split, text in select_entries(scene["absent"]) + select_entries(labels["absent"]):
        tally.add(split, "absent", text, not find(text))


def build_index(frames, semantics):
    with Mapper(GivenPoses(), semantics, update=AnchoredUpdate(steps=0)) as mapper:
        for frame in frames:
            mapper.add(frame)
        mapper.finish()
        return MapIndex(mapper.map)


# The plane itself would be taken for the floor.
@mock.patch("scene4d.freeocc.objects.object_map._find_floor_if_any", lambda _: None)
def score_image(tally, split, image, ground_truth, names, semantics):
    height, width = ground_truth.shape
    camera = Camera.pinhole(0.8 * width, 0.8 * width, width / 2, height / 2, width, height)
    depth = np.full((height, width), IMAGE_DEPTH, np.float32)
    index = build_index([Frame(0, 0.0, image, camera, depth, np.eye(4))], semantics)
    index.map.metric = False  # sizes on the plane are not the objects' own
    for class_index, name in enumerate(names):
        fraction = np.mean(ground_truth == class_index)
        if fraction == 0:
            tally.add(split, "absent", name, not index.find(name))
        elif fraction >= MIN_PRESENT_FRACTION:
            points = np.reshape([each.points for each in index.find(name)[:1]], (-1, 3))
            columns, rows = (points[:, :2] / IMAGE_DEPTH * 0.8 * width + [width / 2, height / 2]).astype(int).T
            is_on_class = ground_truth[rows.clip(0, height - 1), columns.clip(0, width - 1)] == class_index
            tally.add(split, "first hit", name, len(points) and is_on_class.mean() >= MIN_HIT_FRACTION)


def locate_room_objects(room):
    """Return, for each class of a generated room's furniture, its instances as rows of x, y, z and radius."""
    spheres = defaultdict(list)
    for label, shapes in itertools.groupby(room.scene, lambda shape: CLASSES[int(shape[raycast.LABEL])]):
        for parts in np.split(np.array(list(shapes)), 2 if label == "chair" else 1):  # the two chairs are consecutive
            centre = parts[:, :3].mean(0)
            radius = (np.linalg.norm(parts[:, :3] - centre, axis=1) + np.linalg.norm(parts[:, 3:6], axis=1)).max()
            spheres[label].append([*centre, radius])
    return {name: np.array(spheres[name]) for name in CLASSES[3:]}


def score_room(tally, split, room, index):
    for name, spheres in locate_room_objects(room).items():
        instances = index.find(name)
        tally.add(split, "first hit", name, is_first_hit_right(instances, spheres))
        tally.add(split, "instance count", f"{name}: {len(instances)}", len(instances) == len(spheres))
    if index.language.prompt_config:
        for text in read_labels()["absent"]:
            if text not in CLASSES:
                tally.add(split, "absent", text, not index.find(text))


def main(kind, *paths):
    tally = Tally()
    if kind == "recording":
        directory, map_path = map(Path, paths)
        score_recording(tally, directory.name, locate_instances(directory), MapIndex(load_map(map_path)).find)
    elif kind == "images":
        names = read_class_names(Path(paths[0]) / "classes.txt")
        semantics = PooledSemantics()
        for index, (image, ground_truth) in enumerate(iterate_labelled_images(Path(paths[0]))):
            score_image(tally, SPLITS[index % 2], image, ground_truth, names, semantics)
    else:
        for seed in range(10, 20):
            room = Room(seed, frames=24, width=320)
            score_room(tally, "true labels", room, build_index(room, LabelImages(names=CLASSES)))
        room = Room(10, frames=24, width=320)
        score_room(tally, "default semantics", room, build_index(room, PooledSemantics()))
    tally.print_results()


if __name__ == "__main__":
    main(*sys.argv[1:])
