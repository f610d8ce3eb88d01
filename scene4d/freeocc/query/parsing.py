"""The grammar of a query: a subject, optionally followed by a spatial relation and another query."""

import re
from typing import NamedTuple

from scene4d.freeocc.semantics.language import normalise_text
from scene4d.utils.errors import UserError

MAX_RELATIONS = 3
_RELATION_BY_PHRASE = {
    **dict.fromkeys(("on top of", "on"), "on"),
    **dict.fromkeys(("underneath", "under", "beneath", "below"), "under"),
    **dict.fromkeys(("above", "over"), "above"),
    **dict.fromkeys(("near to", "near", "next to", "close to", "closest to", "nearest to", "beside"), "near"),
    **dict.fromkeys(("in front of", "behind", "by the", "at the"), "near"),
    **dict.fromkeys(("inside", "in the"), "in"),
}
# "Turn on the light" and "put on my feet" hold no relation.
_RELATION = re.compile(rf"(?<!\bturn)(?<!\bswitch)(?<!\bput) (?:that is |which is )?({'|'.join(_RELATION_BY_PHRASE)}) ")
_REQUEST = re.compile(
    r"^(?:please )?(?:find(?: me)?|go to|show(?: me)?|bring(?: me)?|where (?:is|are)|i (?:need|want)) "
)
_FUNCTION = re.compile(
    r"(?:(?:some|any)(?:thing|where)|(?:a |an |the )?(?:place|way|thing|object|spot)s?) "
    r"(?:to|for|that|which|where|i|you) "
    r"|(?:where|what) (?:can|do|to) |to "
)


class Query(NamedTuple):
    """`subject` in the `relation` to some instance of `reference`, or without a relation `subject` alone."""

    subject: str
    relation: str | None = None
    reference: "Query | None" = None


def parse_query(text: str, names: tuple[str, ...]) -> Query:
    """Split `text` at its relations. A text that is one of the vocabulary's `names` stays whole."""
    text = normalise_text(text)
    if len(_RELATION.findall(text)) > MAX_RELATIONS:
        raise UserError(f"text={text!r} has more than {MAX_RELATIONS} relations, such as on, near and under.")
    if text in map(normalise_text, names):
        return Query(text)
    text = _REQUEST.sub("", text.rstrip("?!. ") or text)
    if match := _RELATION.search(text):
        return Query(text[: match.start()], _RELATION_BY_PHRASE[match[1]], parse_query(text[match.end() :], names))
    return Query(text)


def describes_function(subject: str) -> bool:
    """Return whether the normalised `subject` asks for things by their use, as "somewhere to sit" does."""
    return bool(_FUNCTION.match(subject))
