"""Hypothesis strategies that corrupt a valid file, to test that its reader returns a result or raises a `UserError`."""

import copy
import re

from hypothesis import strategies as st

_TOKENS = [b"", b"-1", b"0", b"nan", b"-inf", b"1e999", b"9" * 25, b"x", b'"', b",", b"\n", b"[", b"\xff", b"\0"]
_VALUES = [None, True, 0, -1, 0.5, 10**30, float("nan"), "", "x", [], {}, [[]], [None], ["x"], {"x": 1}]


@st.composite
def corrupt_bytes(draw, content):
    """Draw `content` truncated, or with one byte, word or line replaced."""
    mutation = draw(st.sampled_from(["word", "truncate", "byte", "line"]))
    if mutation in ("word", "line"):
        matches = list(re.finditer(rb"[\w.+-]+" if mutation == "word" else rb"[^\n]*\n?", content))
        start, end = draw(st.sampled_from(matches)).span() if matches else (0, 0)
        return content[:start] + draw(st.sampled_from([*_TOKENS, 2 * content[start:end]])) + content[end:]
    offset = draw(st.integers(0, len(content) - 1))
    if mutation == "truncate":
        return content[:offset]
    return content[:offset] + draw(st.binary(min_size=1, max_size=1)) + content[offset + 1 :]


@st.composite
def mutate_tree(draw, tree):
    """Draw parsed JSON or YAML with one entry, at any depth, removed or replaced."""
    wrapper = [copy.deepcopy(tree)]  # so that the root can be replaced too
    parent, key = draw(st.sampled_from(list(_iterate_entries(wrapper))))
    if parent is not wrapper and draw(st.integers(0, 4)) == 4:
        del parent[key]
    else:
        parent[key] = draw(st.sampled_from(_VALUES))
    return wrapper[0]


def _iterate_entries(node):
    """Yield (container, key) for every dict entry and the first two items of every list, recursively."""
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(min(len(node), 2)):
            yield node, key
            yield from _iterate_entries(node[key])
