"""Einsum of any equation, as transposes and matrix products of two operands at a time."""

import math
from typing import NamedTuple

from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.rule import rule
from onnx_inlay.compiler.rewrite.shapes import on_rows, reshape, take, transpose
from onnx_inlay.compiler.rewrite.views import Node, Tensor

_FOR_ELLIPSIS = "".join(chr(code) for code in range(0x3B1, 0x3CA))


class _Term(NamedTuple):
    tensor: Tensor
    letters: str

    def size(self, letters: list[str]) -> int:
        return math.prod(self.tensor.shape[self.letters.index(letter)] for letter in letters)


@rule("Einsum")
def einsum_as_matmul(node: Node, op: Builder) -> Tensor:
    left, arrow, right = node.get("equation").replace(" ", "").partition("->")
    spelt = [
        _spelt(letters, x.rank) for letters, x in zip(left.split(","), node.inputs, strict=True)
    ]
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if left.count(c) == 1 and c.isalpha()))
    wanted = _spelt(right, node.y.rank)
    terms = [_plain(op, _Term(*pair)) for pair in zip(node.inputs, spelt, strict=True)]
    while len(terms) > 1:
        first, second, *rest = terms
        needed = wanted + "".join(term.letters for term in rest)
        terms = [_product(op, first, second, needed), *rest]
    last = _summed(op, terms[0], wanted)
    order = [last.letters.index(letter) for letter in wanted if letter in last.letters]
    return reshape(op, transpose(op, last.tensor, order), node.y.shape)


def _spelt(letters: str, rank: int) -> str:
    """An ellipsis stands for the last few of some letters of its own."""
    count = rank - len(letters.replace("...", ""))
    return letters.replace("...", _FOR_ELLIPSIS[len(_FOR_ELLIPSIS) - count :])


def _plain(op: Builder, term: _Term) -> _Term:
    """Without axes of one, which only broadcast, and with each repeated letter's diagonal."""
    kept = [(c, size) for c, size in zip(term.letters, term.tensor.shape, strict=True) if size > 1]
    x, letters = reshape(op, term.tensor, [size for _, size in kept]), "".join(c for c, _ in kept)
    while repeated := next((c for c in letters if letters.count(c) > 1), None):
        pair = [letters.index(repeated), letters.rindex(repeated)]
        others, size = [axis for axis in range(x.rank) if axis not in pair], x.shape[pair[0]]
        flat = reshape(
            op, transpose(op, x, others + pair), [*(x.shape[a] for a in others), size**2]
        )
        x = take(op, flat, len(others), range(0, size**2, size + 1))
        letters = "".join(letters[axis] for axis in others) + repeated
    return _Term(x, letters)


def _summed(op: Builder, term: _Term, needed: str) -> _Term:
    x = term.tensor
    axes = [axis for axis, letter in enumerate(term.letters) if letter not in needed]
    if not axes:
        return term
    sums = on_rows(op, x, axes, lambda rows: op.ReduceSum(rows, axes=[1], keepdims=1))
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return _Term(reshape(op, sums, shape), "".join(c for c in term.letters if c in needed))


def _product(op: Builder, a: _Term, b: _Term, needed: str) -> _Term:
    a, b = _summed(op, a, needed + b.letters), _summed(op, b, needed + a.letters)
    batch = [c for c in a.letters if c in b.letters and c in needed]
    inner = [c for c in a.letters if c in b.letters and c not in needed]
    rows, columns = ([c for c in x.letters if c not in batch + inner] for x in (a, b))

    def matrices(term: _Term, *sides: list[str]) -> Tensor:
        order = [term.letters.index(letter) for side in (batch, *sides) for letter in side]
        shape = [term.size(side) for side in ([batch] if batch else []) + list(sides)]
        return reshape(op, transpose(op, term.tensor, order), shape)

    left, right = matrices(a, rows, inner), matrices(b, inner, columns)
    shape = [a.size([c]) for c in batch + rows] + [b.size([c]) for c in columns]
    product = left @ right if inner else left * right
    return _Term(reshape(op, product, shape), "".join(batch + rows + columns))
