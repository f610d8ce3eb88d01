"""What a text asks for, and the margin by which an embedding shows that rather than any other known word."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float32
from torch import Tensor

from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.query.parsing import describes_function
from scene4d.freeocc.semantics.colour_words import COLOUR_WORDS, parse_colour_word
from scene4d.freeocc.semantics.language import SOFTMAX_TEMPERATURE, Language, normalise_text
from scene4d.freeocc.semantics.lexicon import Noun, load_lexicon, remove_articles
from scene4d.utils.errors import make_unknown_choice_error

# As a word's cosine with the text rises from the first to the second, it fades out as a negative prompt.
_RELATED_SIMILARITY = 0.8
_SYNONYM_SIMILARITY = 0.92
_NEAR_SYNONYM_MARGIN = 0.02  # subtracted from the cosine of a word that is nearly a synonym
_HYPERNYM_MARGIN = 0.03  # the same for a more general word: "sofa" outscores "beige sofa" even on a beige one
_MIN_RELATIVE_SIMILARITY = 0.65  # of the median cosine of the best word in this map, which a match must exceed
_GUESSED_NOUN_COUNT = 2  # for a function that the lexicon lacks


@dataclass
class Target:
    """The meaning of a query's subject."""

    texts: list[str]  # the positive prompts, any of which may match
    embeddings: Float32[Tensor, "texts channels"]
    margins: Float32[Tensor, " words"]  # subtracted from the cosine of each negative prompt; inf disables it
    noun: Noun | None  # what the subject names, if the lexicon has it
    colour: str | None  # a colour word that must hold for the surface

    def get_noun(self, text_index: int) -> Noun | None:
        """Return the kind of an object that matched `texts[text_index]`."""
        is_specific = self.noun is not None and self.noun.max_size is not None
        return self.noun if is_specific else load_lexicon().find_head_noun(self.texts[text_index])


class TextMatcher:
    """Scores texts against the embeddings that a map has at one revision."""

    def __init__(self, scene_map: SceneMap, language: Language) -> None:
        self._scene_map = scene_map
        self._language = language
        self._words = list(language.names)
        self._word_embeddings = language.embeddings
        if language.prompt_config:
            self._words += load_lexicon().names
            self._word_embeddings = torch.cat([language.embeddings, language.embed_cached(load_lexicon().names)])
        self._word_similarities = scene_map.compute_similarities(self._word_embeddings)
        # Cosines differ from model to model, so the threshold for a poor match is read from the map.
        self._min_similarity = 0.0
        if language.prompt_config and len(self._word_similarities):
            self._min_similarity = _MIN_RELATIVE_SIMILARITY * float(np.median(self._word_similarities.amax(1).numpy()))

    def resolve_target(self, subject: str) -> Target:
        """Return what the normalised `subject` asks for. A closed set raises `UserError` if it has no such class."""
        return self._resolve_open(subject) if self._language.prompt_config else self._resolve_closed(subject)

    def compute_probabilities(self, target: Target) -> Float32[np.ndarray, " embeddings"]:
        """Return for each of the map's embeddings the softmax of `target` against the best negative prompt."""
        if not target.texts:
            return np.zeros(len(self._word_similarities), np.float32)
        positive = self._scene_map.compute_similarities(target.embeddings).amax(1)
        return torch.sigmoid(
            (positive - self._compute_negative(target, self._word_similarities)) / SOFTMAX_TEMPERATURE
        ).numpy()

    def compute_margins(self, target: Target, embeddings: Float32[Tensor, "n channels"]) -> Float32[Tensor, "n texts"]:
        """Return the cosine of `embeddings` with each of `target.texts`, minus that with the best negative prompt."""
        negative = self._compute_negative(target, embeddings @ self._word_embeddings.T)
        return embeddings @ target.embeddings.T - negative[:, None]

    def compute_colour_margin(self, target: Target, embedding: Float32[Tensor, " channels"]) -> float:
        """Return the cosine of `embedding` with the target in its colour, minus that in the best colour."""
        if target.colour is None or target.noun is None:
            return 0.0
        similarities = self._language.embed([f"{colour} {target.noun.name}" for colour in COLOUR_WORDS]) @ embedding
        return float(similarities[COLOUR_WORDS.index(target.colour)] - similarities.max())

    def _compute_negative(self, target: Target, word_similarities: Tensor) -> Tensor:
        return (word_similarities - target.margins).amax(1).clamp(min=self._min_similarity)

    def _resolve_open(self, subject: str) -> Target:
        lexicon = load_lexicon()
        text = remove_articles(subject)
        colour = None if lexicon.find_noun(text) else parse_colour_word(text)
        if colour and lexicon.find_noun(text.removeprefix(colour)):  # the surface's own colour decides
            text = text.removeprefix(colour).strip()
        noun = None
        if describes_function(subject):
            kinds = lexicon.find_nouns_for_function(subject) or self._guess_nouns(subject)
            texts = [name for kind in kinds for name in lexicon.list_hyponyms(kind)]
        elif noun := lexicon.find_noun(text):
            texts = [text] * (noun.max_size is not None) + lexicon.list_hyponyms(noun.name)
        else:
            noun = lexicon.find_head_noun(text)
            texts = [text]
        texts = list(dict.fromkeys(texts))
        embeddings = self._language.embed(texts)

        related_words = lexicon.list_compatible_nouns(noun) if noun else set()
        word_nouns = [lexicon.find_noun(word) for word in self._words]
        canonical_words = [each.name if each else word for each, word in zip(word_nouns, self._words, strict=True)]
        is_related = torch.tensor([word in related_words or f" {word} " in f" {text} " for word in canonical_words])
        text_similarities = (self._word_embeddings @ embeddings.T).amax(1)
        synonymy = ((text_similarities - _RELATED_SIMILARITY) / (_SYNONYM_SIMILARITY - _RELATED_SIMILARITY)).clamp(
            min=0
        )
        margins = torch.where(is_related, _HYPERNYM_MARGIN, _NEAR_SYNONYM_MARGIN * synonymy)
        margins = torch.where(synonymy < 1, margins, torch.inf)
        return Target(texts, embeddings, margins, noun, colour)

    def _guess_nouns(self, subject: str) -> list[str]:
        names = load_lexicon().names
        similarities = self._language.embed(names) @ self._language.embed([subject])[0]
        return [names[index] for index in similarities.topk(_GUESSED_NOUN_COUNT).indices.tolist()]

    def _resolve_closed(self, subject: str) -> Target:
        """The subject is a class, or a synonym, hypernym or function of classes, optionally with a colour."""
        colour = None
        texts = self._find_classes(subject)
        if not texts and (colour := parse_colour_word(subject)):
            texts = self._find_classes(remove_articles(subject).removeprefix(colour).strip())
        is_known_function = describes_function(subject) and load_lexicon().find_nouns_for_function(subject)
        if not texts and not is_known_function:
            raise make_unknown_choice_error("class", subject, self._language.names)
        indices = [self._words.index(text) for text in texts]
        margins = torch.zeros(len(self._words))
        margins[indices] = torch.inf
        return Target(texts, self._word_embeddings[indices], margins, None, colour)

    def _find_classes(self, subject: str) -> list[str]:
        lexicon = load_lexicon()
        for text in (subject, remove_articles(subject)):
            if classes := [word for word in self._words if normalise_text(word) == text]:
                return classes
        noun = lexicon.find_noun(subject)
        kinds = lexicon.find_nouns_for_function(subject) if describes_function(subject) else [noun.name] if noun else []
        head_nouns = {word: lexicon.find_head_noun(word) for word in self._words}
        return [word for word, head in head_nouns.items() if head and lexicon.list_hypernyms(head.name) & set(kinds)]
