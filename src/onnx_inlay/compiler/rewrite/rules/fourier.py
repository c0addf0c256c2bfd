"""Fourier transforms as products with their matrices."""

from typing import Any

import numpy as np

from onnx_inlay.compiler.rewrite.builder import Builder
from onnx_inlay.compiler.rewrite.rule import rule
from onnx_inlay.compiler.rewrite.shapes import reshape, take, transpose
from onnx_inlay.compiler.rewrite.views import Node, Tensor


@rule("DFT")
def dft_as_matmul(node: Node, op: Builder) -> Tensor:
    x, y = node.x, node.y
    axis = x.axis(node.get("axis", -2))
    size, count = x.shape[axis], y.shape[axis]
    op.afford(size * x.shape[-1] * count * y.shape[-1])
    impulses = _impulses(size, x.shape[-1])
    if node.get("inverse"):
        invert = np.fft.irfft if node.get("onesided") else np.fft.ifft
        responses = invert(impulses, count)
    else:
        responses = np.fft.fft(impulses, node.get("dft_length", size))[:, :count]
    order = [*(other for other in range(x.rank - 1) if other != axis), axis, x.rank - 1]
    rows = reshape(op, transpose(op, x, order), [x.size // len(impulses), len(impulses)])
    product = reshape(op, rows @ _as_real(responses, y.shape[-1]), [y.shape[a] for a in order])
    return transpose(op, product, np.argsort(order).tolist())


@rule("STFT")
def stft_as_matmul(node: Node, op: Builder) -> Tensor:
    x, window = node.x, node.input("window")
    batch, frames, bins, _ = node.y.shape
    length = window.size if window else node.get("frame_length")
    parts = x.size // (batch * x.shape[1])
    op.afford(max(length * parts * bins * 2, frames * length))
    places = np.arange(frames)[:, None] * np.ravel(node.get("frame_step"))[0] + np.arange(length)
    framed = reshape(op, take(op, x, 1, places.ravel()), [batch * frames, length, parts])
    impulses = _impulses(length, parts)
    if window and window.is_constant:
        impulses = impulses * window.value
    elif window:
        framed = framed * reshape(op, window, [length, 1])
    rows = reshape(op, framed, [batch * frames, length * parts])
    return reshape(op, rows @ _as_real(np.fft.fft(impulses)[:, :bins], 2), node.y.shape)


def _impulses(size: int, parts: int) -> Any:
    """A signal for each real number of an input, whose last axis may be real and imaginary."""
    return np.kron(np.eye(size), np.array([[1], [1j]])[:parts])


def _as_real(responses: Any, parts: int) -> Any:
    return np.stack([responses.real, responses.imag][:parts], axis=-1).reshape(len(responses), -1)
