"""Have a compiled decoder count its own tokens, so that it is right in every turn.

genai pads a prompt to whole chunks, and the position that it passes counts that padding from the
second turn on. The only state that it carries for a model is the cache. So the count goes into a
layer of cache of its own.
"""

from typing import Any

import numpy as np

from onnx_inlay.formats.elements import ELEMENTS, INT64
from onnx_inlay.llm.config import Decoder
from onnx_inlay.llm.draft import Draft

_BASE = 256
"""Of the count's digits, since a cache may hold bytes."""
_WORTHS = _BASE ** np.arange(3)


class Counter:
    """The count, as one model reads and writes it."""

    def __init__(self, draft: Draft, element: int) -> None:
        decoder = draft.network.decoder
        self._draft, self._described = draft, (element, decoder.cache_shape)
        self._past, self._present = decoder.counter
        self._places = np.stack(_places(decoder), axis=1)
        draft.input(self._past, *self._described)

    def read(self) -> str:
        host = self._draft.host
        digits = host("Cast", host("GatherND", self._past, self._places), to=INT64)
        return host("ReduceSum", host("Mul", digits, _WORTHS))

    def write(self, count: str) -> None:
        host = self._draft.host
        digits = host("Mod", host("Div", count, _WORTHS), np.array(_BASE))
        stored = host("Cast", digits, to=self._described[0])
        written = host("ScatterND", self._past, self._places, stored)
        self._draft.output(written, self._present, *self._described)


def counted(decoder: Decoder, element: int, tokens: int) -> Any:
    """Give the layer of cache that says there have been so many tokens."""
    cache = np.zeros(decoder.cache_shape, ELEMENTS[element].numpy)
    cache[_places(decoder)] = tokens // _WORTHS % _BASE
    return cache


def _places(decoder: Decoder) -> Any:
    return np.unravel_index(range(len(_WORTHS)), decoder.cache_shape)
