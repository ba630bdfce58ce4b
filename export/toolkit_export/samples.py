"""Built-in text, for measuring activations and for checking an export against its original."""

from importlib import resources

import numpy as np
import torch

from toolkit.backends.export import ParityRow, parity_sequences
from toolkit.tokens import Array, graph_inputs, plain_tokenizer
from toolkit_export.checkpoint import Checkpoint

TEXTS = resources.files(__package__).joinpath("samples.txt").read_text(encoding="utf-8").splitlines()
_ENDINGS = [" It was", " Topic:", " This is about", " Category:"]
_HYPOTHESES = ["This example is sports.", "It is about money.", "The writer feels sad.", "This example is positive."]
_WORDS = " great bad good sports business yes no the"


class Samples:
    """Prompts like the ones that a checkpoint will see."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.special_tokens = checkpoint, checkpoint.special_tokens
        self.tokenizer = plain_tokenizer(checkpoint.tokenizer_definition())
        self.words = self.encode(_WORDS) if checkpoint.head.endswith("-lm") else []

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def prompt(self, number: int, length: int | None = None) -> ParityRow:
        """A prompt from one text, or from as much text as makes it `length` tokens long. It has no logits yet."""
        special_tokens = self.special_tokens
        limit = min(length or 128, self.checkpoint.max_tokens)
        source = TEXTS[number] if length is None else " ".join(TEXTS[number:] + TEXTS)
        text = self.encode(self.checkpoint.sentence.prompt + source)
        room = limit - len(special_tokens.opening) - len(special_tokens.closing)
        hypothesis: list[int] = []
        ending: list[int]
        if self.checkpoint.head == "sentence-encoder":
            ending, pick = [], 0
        elif not self.words:
            hypothesis = self.encode(_HYPOTHESES[number % 4])[: room // 4] if number % 3 < 2 else []
            ending, pick = special_tokens.separator + hypothesis if hypothesis else [], 0
        else:
            ending, pick = self.encode(_ENDINGS[number % 4])[: room // 4], -1
            if special_tokens.mask is not None:
                ending, pick = [*ending, special_tokens.mask, self.encode(".")[-1]], -2 - len(special_tokens.closing)
        ids = special_tokens.opening + text[: max(room - len(ending), 1)] + ending + special_tokens.closing
        second = len(ids) - (
            len(hypothesis) + len(special_tokens.closing) if hypothesis and special_tokens.typed else 0
        )
        return ParityRow(ids, second, pick % len(ids), [])

    def with_logits(self, row: ParityRow) -> ParityRow:
        """Add what the original torch model gives for the row."""
        inputs = {"input_ids": torch.tensor([row.ids]), "attention_mask": torch.ones(1, len(row.ids), dtype=torch.long)}
        if self.special_tokens.typed:
            inputs["token_type_ids"] = (torch.arange(len(row.ids))[None] >= row.segment_start).long()
        output = self.checkpoint.model(**inputs)[0][0]
        if self.checkpoint.head == "classifier":
            logits = output
        elif self.checkpoint.averages:
            logits = output.mean(dim=0)
        else:
            logits = output[row.output_position]
        chosen = logits[self.words] if self.words else logits
        return ParityRow(row.ids, row.segment_start, row.output_position, chosen.tolist(), float(logits.logsumexp(0)))

    def inputs(self, rows: list[ParityRow]) -> dict[str, Array]:
        """Every input that a graph might take."""
        names = ("ids", "types", "places", "mask", "picks", "pooled")
        inputs = graph_inputs(parity_sequences(rows), "equal", self.checkpoint.max_tokens, names)
        past = np.zeros(self.checkpoint.past_shape or [1] * 5, np.float32)
        return inputs | {"words": np.array(self.words, np.int32), "past": past}
