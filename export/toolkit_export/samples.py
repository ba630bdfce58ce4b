"""Built-in text, for measuring activations and for checking an export against its original."""

from importlib import resources

import numpy as np
import torch

from toolkit.runtime.batching import graph_inputs
from toolkit.runtime.export import Reference, reference_sequences
from toolkit.tokens import Array, plain_tokenizer
from toolkit_export.checkpoint import Checkpoint

TEXTS = resources.files(__package__).joinpath("samples.txt").read_text(encoding="utf-8").splitlines()
_ENDINGS = [" It was", " Topic:", " This is about", " Category:"]
_HYPOTHESES = ["This example is sports.", "It is about money.", "The writer feels sad.", "This example is positive."]
_WORDS = " great bad good sports business yes no the"


class Samples:
    """Prompts like the ones that a checkpoint will see."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.framing = checkpoint, checkpoint.framing
        self.tokenizer = plain_tokenizer(checkpoint.tokenizer_definition())
        self.words = self.encode(_WORDS) if checkpoint.head.endswith("-lm") else []

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def prompt(self, number: int, length: int | None = None) -> Reference:
        """A prompt from one text, or from as much text as makes it `length` tokens long. It has no logits yet."""
        framing = self.framing
        limit = min(length or 128, self.checkpoint.max_tokens)
        text = self.encode(TEXTS[number] if length is None else " ".join(TEXTS[number:] + TEXTS))
        room = limit - len(framing.opening) - len(framing.closing)
        hypothesis: list[int] = []
        if not self.words:
            hypothesis = self.encode(_HYPOTHESES[number % 4])[: room // 4] if number % 3 < 2 else []
            ending, pick = framing.separator + hypothesis if hypothesis else [], 0
        else:
            ending, pick = self.encode(_ENDINGS[number % 4])[: room // 4], -1
            if framing.mask is not None:
                ending, pick = [*ending, framing.mask, self.encode(".")[-1]], -2 - len(framing.closing)
        ids = framing.opening + text[: max(room - len(ending), 1)] + ending + framing.closing
        second = len(ids) - (len(hypothesis) + len(framing.closing) if hypothesis and framing.typed else 0)
        return Reference(ids, second, pick % len(ids), [])

    def with_logits(self, row: Reference) -> Reference:
        """Add what the original torch model gives for the row."""
        inputs = {"input_ids": torch.tensor([row.ids]), "attention_mask": torch.ones(1, len(row.ids), dtype=torch.long)}
        if self.framing.typed:
            inputs["token_type_ids"] = (torch.arange(len(row.ids))[None] >= row.second).long()
        output = self.checkpoint.model(**inputs)[0][0]
        logits = output if self.checkpoint.head == "classifier" else output[row.pick]
        chosen = logits[self.words] if self.words else logits
        return Reference(row.ids, row.second, row.pick, chosen.tolist(), float(logits.logsumexp(0)))

    def inputs(self, rows: list[Reference]) -> dict[str, Array]:
        """Every input that a graph might take."""
        names = ("ids", "types", "places", "mask", "picks")
        inputs = graph_inputs(reference_sequences(rows), "equal", self.checkpoint.max_tokens, names)
        past = np.zeros(self.checkpoint.past_shape or [1] * 5, np.float32)
        return inputs | {"words": np.array(self.words, np.int32), "past": past}
