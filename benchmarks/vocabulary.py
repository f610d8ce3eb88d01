"""Labels without a class list: python -m benchmarks.vocabulary DIRECTORY [VISION_LANGUAGE_MODEL ...]

DIRECTORY holds images/, labels/ and classes.txt. Each image is a separate scene, and a word counts as the class with
the most similar text embedding. No setting of the vocabulary selection was tuned on these images.
"""

import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from benchmarks.segmentation import (
    UNLABELLED,
    compute_confusion_matrix,
    describe_confusion_matrix,
    iterate_labelled_images,
)
from scene4d.freeocc.semantics.pooled import PooledSemantics
from scene4d.freeocc.semantics.vlm_vocabulary import VlmTagger
from scene4d.freeocc.vocabulary_selection import select_confident_words
from scene4d.io.class_list import read_class_names

IMAGE_AREA = 9.0  # square metres: a Kinect's view of a wall 3 m away


@dataclass
class Totals:
    """Sums over images. A class counts once per image."""

    image_count: int = 0
    word_count: int = 0
    true_positive_count: int = 0
    predicted_class_count: int = 0
    ground_truth_class_count: int = 0
    confusion: np.ndarray | int = 0

    def add_image(self, word_count, confusion, predicted_classes):
        ground_truth_classes = np.flatnonzero(confusion.sum(1))
        self.image_count += 1
        self.word_count += word_count
        self.true_positive_count += len(np.intersect1d(predicted_classes, ground_truth_classes))
        self.predicted_class_count += len(predicted_classes)
        self.ground_truth_class_count += len(ground_truth_classes)
        self.confusion = self.confusion + confusion

    def __str__(self):
        precision = self.true_positive_count / self.predicted_class_count
        recall = self.true_positive_count / self.ground_truth_class_count
        return (
            f"{self.word_count / self.image_count:.1f} words in use, class precision {precision:.1%} and recall "
            f"{recall:.1%}, {describe_confusion_matrix(self.confusion)}"
        )


def main(directory, *vlm_names):
    classes = read_class_names(directory / "classes.txt")
    semantics = PooledSemantics()
    language = semantics.language
    taggers = {name: VlmTagger(name) for name in vlm_names}
    totals = defaultdict(Totals)
    for image, ground_truth in iterate_labelled_images(directory):
        segments = semantics.segment_image(image).resize(*ground_truth.shape[::-1])
        area_fractions = np.bincount(segments.ids.ravel(), minlength=len(segments.embeddings)) / ground_truth.size
        present_classes = np.unique(ground_truth[ground_truth != UNLABELLED])
        vocabularies = {"built-in list": language.names, "the dataset's classes": classes}
        vocabularies |= {name: tagger.build_vocabulary([image]) for name, tagger in taggers.items()}
        vocabularies["the image's true classes"] = [classes[index] for index in present_classes]
        for source, words in vocabularies.items():
            word_embeddings = language.embed(words)
            word_classes = (word_embeddings @ language.embed(classes).T).argmax(1)
            similarities = segments.embeddings @ word_embeddings.T
            selected = select_confident_words(similarities, torch.from_numpy(IMAGE_AREA * area_fractions))
            for variant, word_indices in {"all words": slice(None), "selected words": selected}.items():
                segment_words = similarities[:, word_indices].argmax(1)
                predicted = word_classes[word_indices][segment_words].numpy()[segments.ids]
                confusion = compute_confusion_matrix(ground_truth, predicted, len(classes))
                totals[source, variant].add_image(len(segment_words.unique()), confusion, np.unique(predicted))
    for (source, variant), total in totals.items():
        print(f"{source}, {variant}: {total}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
