"""Built-in knowledge of English nouns: synonyms, hypernyms, sizes and functions. Texts outside it work without it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from scene4d.freeocc.semantics.language import normalise_text

_STRUCTURE = "structure"  # the category of walls, floors and ceilings
_ARTICLES = frozenset(("a", "an", "the", "my", "your", "our", "some", "any"))
_MODIFIER_WORDS = ("with", "of", "made", "that", "which", "for", "full")  # each ends a noun phrase


@dataclass(frozen=True)
class Noun:
    """A kind of thing, or a category of kinds such as furniture."""

    name: str
    max_size: float | None  # the largest usual horizontal size in metres; None for a category
    parents: tuple[str, ...] = ()
    parts: tuple[str, ...] = ()  # nouns that may cover much of it, as clothes do a person


class Lexicon:
    """The content of `nouns.txt` and `functions.txt`.

    Attributes:
        names: Of the nouns that are not categories.
    """

    def __init__(self) -> None:
        self._nouns: dict[str, Noun] = {}  # by the stemmed form of each synonym
        for synonyms, (size,), *relatives in _read_table("nouns.txt"):
            noun = Noun(synonyms[0], float(size), *map(tuple, relatives))
            self._nouns |= {_stem_phrase(synonym): noun for synonym in synonyms}
        self.names = tuple(dict.fromkeys(noun.name for noun in self._nouns.values()))
        for name, parents_of_category in _CATEGORIES.items():
            self._nouns[_stem_phrase(name)] = Noun(name, None, parents_of_category)
        self._hypernyms = {name: self.list_hypernyms(name) for name in self.names}
        self._functions = [
            (_stem_phrase(phrase).split(), names)
            for phrases, names in _read_table("functions.txt")
            for phrase in phrases
        ]

    def find_noun(self, text: str) -> Noun | None:
        """Return the noun of which all of `text` is a synonym, in the singular or plural."""
        return self._nouns.get(_stem_phrase(text))

    def find_head_noun(self, text: str) -> Noun | None:
        """Return the noun that `text` describes: `chair` for "black chair with metal legs"."""
        words = normalise_text(text).split()
        stop = next((index for index, word in enumerate(words) if index and word in _MODIFIER_WORDS), len(words))
        phrases = (text, *(" ".join(words[start:stop]) for start in range(stop)))
        return next(filter(None, map(self.find_noun, phrases)), None)

    def list_hypernyms(self, name: str) -> set[str]:
        """Return the noun `name` and everything that it is a kind of; nothing if it is unknown."""
        noun = self.find_noun(name)
        return {noun.name}.union(*map(self.list_hypernyms, noun.parents)) if noun else set()

    def is_structure(self, name: str) -> bool:
        """Return whether `name` is a kind of wall, floor or ceiling."""
        return _STRUCTURE in self.list_hypernyms(name)

    def list_hyponyms(self, name: str) -> list[str]:
        """Return those of `names` that are the noun `name` or a kind of it."""
        return [other for other, hypernyms in self._hypernyms.items() if name in hypernyms]

    def list_compatible_nouns(self, noun: Noun) -> set[str]:
        """Return the nouns that may also be true of a surface of `noun`: its hypernyms, hyponyms and parts."""
        return self.list_hypernyms(noun.name).union(*map(self.list_hyponyms, (noun.name, *noun.parts)))

    def find_nouns_for_function(self, text: str) -> list[str]:
        """Return the nouns that serve the function in `text`, such as "somewhere to sit"; none if it is unknown.

        The phrase with the most words in `text` wins, and of those the earliest, which is usually the verb.
        """
        words = _stem_phrase(text).split()
        matches = [
            (-len(phrase), min(map(words.index, phrase)), names)
            for phrase, names in self._functions
            if set(phrase) <= set(words)
        ]
        return min(matches)[2] if matches else []


_CATEGORIES: dict[str, tuple[str, ...]] = {
    "seat": ("furniture",),
    "screen": ("electronics",),
    **dict.fromkeys((_STRUCTURE, "furniture", "appliance", "electronics", "container", "decoration", "stationery"), ()),
    **dict.fromkeys(("tableware", "cookware", "vehicle", "musical instrument", "exercise equipment", "animal"), ()),
}


@cache
def load_lexicon() -> Lexicon:
    return Lexicon()


def remove_articles(text: str) -> str:
    """Return `text` normalised, and without words such as "the" and "my" unless it has no others."""
    words = normalise_text(text).split()
    return " ".join([word for word in words if word not in _ARTICLES] or words)


def _read_table(file_name: str) -> Iterator[list[list[str]]]:
    """Yield each line's fields, which semicolons separate, as lists of their comma-separated items."""
    for line in Path(__file__).with_name(file_name).read_text(encoding="utf-8").splitlines():
        if not line.startswith("#"):
            yield [field.split(", ") if field else [] for field in line.split("; ")]


def _stem_phrase(text: str) -> str:
    """Return a key that is equal for a singular and its regular plural. "glasses" stays distinct from "glass"."""
    return " ".join(map(_stem_word, remove_articles(text).split()))


def _stem_word(word: str) -> str:
    if word.endswith("ies"):
        return word[:-3] + "y"
    if word.endswith(("xes", "ches", "shes")):
        return word[:-2]
    return word[:-1] if word.endswith("s") and not word.endswith("ss") else word
