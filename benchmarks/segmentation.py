"""Open-vocabulary mIoU on labelled images: python -m benchmarks.segmentation DIRECTORY [default|trident]

DIRECTORY holds images/, labels/ and classes.txt. The default settings were chosen on every second image, starting
with the first.
"""

import sys
from pathlib import Path

import numpy as np
import PIL.Image
import yaml
from tqdm import tqdm

import scene4d
from scene4d.datamodules.indoor.images import read_colour
from scene4d.experiments.config.instantiate import instantiate_target
from scene4d.freeocc import Segmenter
from scene4d.io.class_list import read_class_names

UNLABELLED = 255


def iterate_labelled_images(directory):
    """Yield each RGB image with its ground-truth class indices."""
    for path in tqdm(sorted((directory / "images").iterdir())):
        yield read_colour(path), np.asarray(PIL.Image.open(directory / f"labels/{path.stem}.png")).astype(int)


def compute_confusion_matrix(ground_truth, predicted, class_count):
    """Return pixel counts, with ground-truth classes as rows."""
    pair_indices = (ground_truth * class_count + predicted)[ground_truth != UNLABELLED]
    return np.bincount(pair_indices, minlength=class_count**2).reshape(class_count, class_count)


def describe_confusion_matrix(confusion):
    """The mIoU is over the classes in the ground truth."""
    is_present = confusion.sum(1) > 0
    unions = confusion.sum(0) + confusion.sum(1) - confusion.diagonal()
    mean_iou = (confusion.diagonal()[is_present] / unions[is_present]).mean()
    return f"mIoU {mean_iou:.1%}, pixel accuracy {confusion.trace() / confusion.sum():.1%}"


def main(directory, config_name="default"):
    names = read_class_names(directory / "classes.txt")
    config_path = Path(scene4d.__file__).parent / f"configs/semantics/{config_name}.yaml"
    segmenter = Segmenter(instantiate_target(yaml.safe_load(config_path.read_text(encoding="utf-8"))))
    confusions = [
        compute_confusion_matrix(ground_truth, segmenter.label(image, names), len(names))
        for image, ground_truth in iterate_labelled_images(directory)
    ]
    for split, split_confusions in {"tuning": confusions[::2], "held out": confusions[1::2], "all": confusions}.items():
        print(f"{split}: {len(split_confusions)} images, {describe_confusion_matrix(sum(split_confusions))}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
