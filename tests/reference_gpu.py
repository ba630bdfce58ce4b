"""A stand-in GPU: ONNX's reference evaluator runs the graphs that ship, with ONNX Runtime's own operators in numpy."""

import math
from itertools import pairwise

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from toolkit.backends.devices import Cuda


class Contrib(OpRun):
    op_domain = "com.microsoft"


def attend(query, key, value, heads, scale, bias=0):
    q, k, v = (x.astype(np.float32).reshape(*x.shape[:-1], heads, -1).swapaxes(-2, -3) for x in (query, key, value))
    scores = q @ k.swapaxes(-1, -2) * scale + bias
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    mixed = weights / weights.sum(axis=-1, keepdims=True) @ v
    return mixed.swapaxes(-2, -3).reshape(query.shape).astype(query.dtype)


class PackedMultiHeadAttention(Contrib):
    def _run(self, query, key, value, bias, token_offset, cumulative, num_heads, scale):
        assert bias is None
        assert query.ndim == 2 and query.shape == key.shape == value.shape
        assert token_offset.dtype == cumulative.dtype == np.int32
        assert cumulative[0] == 0 and cumulative[-1] == len(query)
        real = np.arange(token_offset.shape[1]) < np.diff(cumulative)[:, None]
        assert token_offset.ravel().tolist() == [*np.flatnonzero(real), *np.flatnonzero(~real)]
        rows = [attend(query[a:b], key[a:b], value[a:b], num_heads, scale) for a, b in pairwise(cumulative)]
        return (np.concatenate(rows),)


class MultiHeadAttention(Contrib):
    def _run(self, query, key, value, bias, mask, attention_bias, num_heads, scale):
        assert bias is None and mask is None
        assert attention_bias.shape in [(len(query), n, query.shape[1], key.shape[1]) for n in (1, num_heads)]
        assert attention_bias.dtype == query.dtype
        return (attend(query, key, value, num_heads, scale, attention_bias),)


class RotaryEmbedding(Contrib):
    def _run(self, x, position_ids, cosines, sines, is_packed_batching, **defaults):
        assert is_packed_batching and not any(defaults.values())
        assert position_ids.dtype == np.int64 and position_ids.shape == x.shape[:2]
        assert position_ids.min() >= 0 and x.dtype == cosines.dtype
        halves = x.astype(np.float32).reshape(*x.shape[:2], -1, 2, cosines.shape[1])
        turned = (halves[..., 0, :] + 1j * halves[..., 1, :]) * (cosines + 1j * sines)[position_ids][:, :, None]
        return (np.stack([turned.real, turned.imag], axis=3).reshape(x.shape).astype(x.dtype),)


class SkipLayerNormalization(Contrib):
    def _run(self, x, skip, gamma, beta, bias, epsilon):
        assert x.ndim == 3 and x.shape == skip.shape
        summed = (x + skip + bias).astype(np.float32)
        normal = (summed - summed.mean(-1, keepdims=True)) / np.sqrt(summed.var(-1, keepdims=True) + epsilon)
        return ((normal * gamma + beta).astype(x.dtype),)


class BiasGelu(Contrib):
    def _run(self, x, bias):
        summed = (x + bias).astype(np.float32)
        return ((summed * (1 + np.vectorize(math.erf)(summed / math.sqrt(2))) / 2).astype(x.dtype),)


class Gelu(OpRun):
    def _run(self, x, approximate="none"):
        y = x.astype(np.float32)
        tanh = np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3))
        return (
            (y * (1 + (tanh if approximate == "tanh" else np.vectorize(math.erf)(y / math.sqrt(2)))) / 2).astype(
                x.dtype
            ),
        )


class ReferenceSession:
    def __init__(self, graph):
        self.model = onnx.load(graph)
        self.input_names = frozenset(item.name for item in self.model.graph.input)
        self.evaluator = ReferenceEvaluator(self.model, new_ops=[*Contrib.__subclasses__(), Gelu])

    def run(self, inputs):
        with np.errstate(all="ignore"):
            return self.evaluator.run(None, inputs)[0]


class ReferenceGpu(Cuda):
    def open(self, graph, unit):
        return ReferenceSession(graph)
