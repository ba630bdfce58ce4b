"""A tiny model that a student can learn: its scores are sums over the row's words."""

import random

import numpy as np
import pytest

from tests import tiny
from tests.conftest import equal_rows
from toolkit.backends import devices, engine
from toolkit.distillation import costs

LABELS = ["sports", "business", "politics", "good", "bad", "slow"]
WORDS = [word for word in tiny.COMMON if word.islower() and word not in LABELS][:120]


def corpus(count, shares=(1, 1, 1, 1, 1, 1), seed=0):
    """Each row mixes its class's own words with others."""
    chance, own = random.Random(seed), [WORDS[at :: len(LABELS)] for at in range(len(LABELS))]
    kinds = chance.choices(range(len(shares)), shares, k=count)
    return [" ".join(chance.choices(own[kind], k=5) + chance.choices(WORDS, k=chance.randint(2, 8))) for kind in kinds]


@pytest.fixture
def passes(monkeypatch, nli):
    """Makes the tiny NLI model count words, and as dear as a real one. Gives each pass's precision and tokens."""
    tokenizer, seen, open_session = tiny.unigram(), [], devices.Cpu.open
    ids = [tokenizer(words, add_special_tokens=False)["input_ids"] for words in (LABELS, WORDS)]
    table = np.zeros((len(tokenizer), len(tokenizer)))
    for at, (word,) in enumerate(ids[1]):
        table[ids[0][at % len(LABELS)][0], word] = 1.0

    def counting(self, graph, unit):
        session, precision = open_session(self, graph, unit), graph.stem.removeprefix("cpu-")

        def logits(tokens):
            seen.extend((precision, row.tobytes()) for row in tokens)
            quirk = np.sin((tokens * np.arange(tokens.shape[1])).sum(axis=1))  # what no linear student can learn
            support = table[tokens[:, -3:-2], tokens].sum(axis=1) - 3.5 + quirk * (1.01 if precision == "int8" else 1)
            return np.column_stack([support, 0 * support, 0 * support]).astype(np.float32)

        manifest = graph.with_name("export.json")
        if graph.name.startswith("cpu-") and manifest.exists() and "deberta" in manifest.read_text():
            session.run = lambda inputs: np.vstack([logits(own) for own in equal_rows(inputs)])
        return session

    error = engine.LoadedGraph.error
    monkeypatch.setattr(devices.Cpu, "open", counting)
    monkeypatch.setattr(
        engine.LoadedGraph,
        "error",
        lambda self, *a, **k: 0 if "deberta" in self.manifest.model_type else error(self, *a, **k),
    )
    monkeypatch.setattr(costs, "_weights", lambda export: 1e9 if "deberta" in export.manifest.model_type else 1e6)
    return seen
