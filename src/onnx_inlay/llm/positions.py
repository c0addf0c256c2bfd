"""What the CPU works out from a pass's position: angles, masks, and places in the cache."""

from functools import cached_property
from typing import Any

import numpy as np

from onnx_inlay.formats.elements import INT32, INT64
from onnx_inlay.llm.draft import Draft

POSITION = "position"
"""How many tokens came before this pass."""


class Positions:
    """Each value is written once, however many layers ask for it.

    A pass attends to the first `past` places of the cache, and then to its own tokens.
    """

    def __init__(self, draft: Draft, tokens: int, cache_shape: tuple[int, ...]) -> None:
        self.tokens, self.cache_shape = tokens, cache_shape
        _, self._heads, self.context, self._size = cache_shape
        self.past = max(self.context - tokens, 1)
        self._host, self._first = draft.host, draft.input(POSITION, INT64, (1,))

    def rows_of(self, table: Any) -> str:
        """Give a table's row for each token, as [1, 1, tokens, width]."""
        places = self._host("Reshape", self._places, np.array([1, 1, -1]))
        return self._host("Gather", table[: self.context], places)

    def visible(self, window: int) -> str:
        """Say which keys each token sees. It sees the last `window`, if that is above zero."""
        host, old = self._host, np.arange(self.past, dtype=np.int32)
        is_written = host("Less", old, host("Cast", self._first, to=INT32))
        new = host("Cast", self._places, to=INT32)
        keys = host("Concat", host("Where", is_written, old, np.int32(self.context)), new, axis=0)
        queries = host("Reshape", new, np.array([1, 1, -1, 1]))
        seen = host("LessOrEqual", keys, queries)
        if not 0 < window < self.context:
            return seen
        return host("And", seen, host("Greater", keys, host("Sub", queries, np.int32(window))))

    @cached_property
    def last(self) -> str:
        last = self._host("Gather", self._places, np.array([-1]))
        return self._host("Cast", last, to=INT32)

    @cached_property
    def value_places(self) -> str:
        """Give ScatterND's indices for new values, which come as [1, heads, tokens, size]."""
        places = self._host("Reshape", self._places, np.array([-1, 1]))
        return self._in_each_head(self._host("Mul", places, np.array([0, 0, 1])), 3)

    @cached_property
    def key_places(self) -> str:
        """Give those for new keys, [1, heads, size, tokens]. Keys lie transposed in their buffer.

        A Reshape of the buffer would have it copied, so each element gets indices of its own.
        """
        host = self._host
        starts = np.arange(self._size)[:, None] * self.context
        flat = host("Reshape", host("Add", starts, self._places), np.array([self._size, -1, 1]))
        rows = host("Mul", host("Div", flat, np.array(self._size)), np.array([0, 0, 1, 0]))
        columns = host("Mul", host("Mod", flat, np.array(self._size)), np.array([0, 0, 0, 1]))
        return self._in_each_head(host("Add", rows, columns), 4)

    @cached_property
    def _places(self) -> str:
        """Past the context, this is an error."""
        places = self._host("Add", self._first, np.arange(self.tokens))
        return self._host("Gather", np.arange(self.context), places)

    def _in_each_head(self, indices: str, depth: int) -> str:
        heads = np.zeros((self._heads, depth), np.int64)
        heads[:, 1] = range(self._heads)
        return self._host("Add", indices, heads.reshape(1, -1, *[1] * (depth - 2), depth))
