"""Random access to a stream that is cheap to read in order and costly to seek in."""

import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from scene4d.utils.errors import UserError

Stream = Generator[tuple[int, Any], None, None]
"""Items, each after its key."""


class StreamCursor:
    """Thread-safe indexing into a stream.

    Args:
        source: The stream's name in error messages.
        keys: The key of each item, such as its timestamp; strictly ascending.
        open_stream: Returns the stream, starting at or before the item with the given key.
        max_skip_count: Up to this many items are read and discarded instead of seeking.
    """

    def __init__(
        self, source: str, keys: Sequence[int], open_stream: Callable[[int], Stream], max_skip_count: int = 120
    ) -> None:
        self._source = source
        self._keys = keys
        self._open_stream = open_stream
        self._max_skip_count = max_skip_count
        self._lock = threading.Lock()
        self._stream: Iterator[tuple[int, Any]] = iter(())
        self._close_stream: Callable[[], object] = lambda: None
        self._current_index: int | None = None
        self._current_item: Any = None

    def __getitem__(self, index: int) -> Any:
        with self._lock:
            previous_index = self._current_index
            self._current_index = None  # so that the next call seeks if this one fails
            if previous_index is None or not 0 <= index - previous_index <= self._max_skip_count:
                self._close_stream()
                stream = self._open_stream(self._keys[index])
                self._stream = stream
                self._close_stream = weakref.finalize(self, stream.close)  # also runs before the interpreter exits
            if index != previous_index:
                self._current_item = next((item for key, item in self._stream if key >= self._keys[index]), None)
            if self._current_item is None:
                raise UserError(f"{self._source} is damaged: frame {index} is missing.")
            self._current_index = index
            return self._current_item
