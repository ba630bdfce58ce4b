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
_LONGEST_PROMPT = 128  # in tokens, where no length is asked for


class Samples:
    """Prompts like the ones that a checkpoint will see.

    Args:
        checkpoint: The loaded model.

    Attributes:
        words: For a language model, the ids of some tokens whose logits are compared.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.special_tokens = checkpoint.special_tokens
        self.tokenizer = plain_tokenizer(checkpoint.tokenizer_definition())
        self.words = self.encode(_WORDS) if checkpoint.head.endswith("-lm") else []

    def encode(self, text: str) -> list[int]:
        """Return a text's token ids, without special tokens."""
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def prompt(self, number: int, length: int | None = None) -> ParityRow:
        """Make a prompt of the kind that the model's head is used with.

        Args:
            number: The index in `TEXTS` of the text to begin with.
            length: The prompt's tokens, for which further texts are added. By default it holds that one text.

        Returns:
            A row that has no logits yet.
        """
        opening = self.special_tokens.opening
        closing = self.special_tokens.closing
        room = min(length or _LONGEST_PROMPT, self.checkpoint.max_tokens) - len(opening) - len(closing)
        hypothesis: list[int] = []
        ending: list[int] = []
        output_position = 0  # It counts from the end if it is negative.
        if self.words:
            ending = self.encode(_ENDINGS[number % len(_ENDINGS)])[: room // 4]
            output_position = -1
            if self.special_tokens.mask is not None:
                ending += [self.special_tokens.mask, self.encode(".")[-1]]
                output_position = -2 - len(closing)
        elif self.checkpoint.head == "classifier" and number % 3 < 2:  # Two prompts in three are pairs.
            hypothesis = self.encode(_HYPOTHESES[number % len(_HYPOTHESES)])[: room // 4]
            ending = self.special_tokens.separator + hypothesis if hypothesis else []
        text = TEXTS[number] if length is None else " ".join(TEXTS[number:] + TEXTS)
        text_ids = self.encode(self.checkpoint.sentence.prompt + text)[: max(room - len(ending), 1)]
        input_ids = opening + text_ids + ending + closing
        segment_start = len(input_ids)
        if hypothesis and self.special_tokens.typed:
            segment_start -= len(hypothesis) + len(closing)
        return ParityRow(input_ids, segment_start, output_position % len(input_ids), [])

    def with_logits(self, row: ParityRow) -> ParityRow:
        """Return the row with the outputs that the original torch model gives for it."""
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
        """Lay rows out as a batch, with every input that a traced graph might take."""
        names = ("ids", "types", "places", "mask", "picks", "pooled")
        inputs = graph_inputs(parity_sequences(rows), "equal", self.checkpoint.max_tokens, names)
        past = np.zeros(self.checkpoint.past_shape or [1] * 5, np.float32)
        return inputs | {"words": np.array(self.words, np.int32), "past": past}
