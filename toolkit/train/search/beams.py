"""One beam search shared by all examples: a text scores the sum of its log-probabilities under each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from toolkit.reporting import Advance, no_progress
from toolkit.train.search.t5 import SharedDecoder

_INPUTS_AT_ONCE = 16


@dataclass(frozen=True)
class Grammar:
    """What is generated: `first`, a span, `second`, a span, and one of `ends`."""

    first: int
    second: int
    ends: Sequence[int]
    banned: Sequence[int]
    stop: int  # the full stop, which may not follow itself

    def ruled_out(self, tokens: Sequence[int]) -> list[int]:
        """Return the token ids that may not follow these."""
        out_of_order = [self.second] if self.second in tokens else self.ends
        repeated_stop = [self.stop] if tokens[-1] == self.stop else []
        return [self.first, *self.banned, *out_of_order, *repeated_stop]


@torch.no_grad()
def shared_beam_search(
    model: Any,
    inputs: Sequence[Sequence[int]],
    grammar: Grammar,
    beam: int,
    longest: int,
    advance: Advance = no_progress,
) -> list[tuple[float, list[int]]]:
    """Generate texts for all inputs at once. Finished texts keep their places in the beam, with no length penalty.

    Args:
        model: A T5 model.
        inputs: Each example's token ids.
        grammar: The form of a text.
        beam: The number of texts to keep.
        longest: The most tokens in a text.
        advance: Hears of the progress, in inputs.

    Returns:
        Each finished text's score and token ids, best first.
    """
    ordered = sorted(inputs, key=len)
    decoders = [
        SharedDecoder(model, ordered[at : at + _INPUTS_AT_ONCE]) for at in range(0, len(ordered), _INPUTS_AT_ONCE)
    ]

    def step(tokens: Sequence[int], parents: Sequence[int]) -> torch.Tensor:
        arguments = [torch.tensor(values, device=model.device) for values in (tokens, parents)]
        return torch.stack([decoder.step(*arguments) for decoder in decoders]).sum(0).double().cpu()

    live = [(float(step([model.config.decoder_start_token_id], [0])[0, grammar.first]), [grammar.first])]
    finished: list[tuple[float, list[int]]] = []
    parents = [0]
    for done in range(1, longest):
        logs = step([tokens[-1] for _, tokens in live], parents)
        for line, (score, tokens) in zip(logs, live, strict=True):
            line += score
            line[grammar.ruled_out(tokens)] = -torch.inf
        best = logs.flatten().topk(min(beam, int(logs.isfinite().sum())))
        pairs = zip(best.values.tolist(), best.indices.tolist(), strict=True)
        grown = [(score, *divmod(index, logs.shape[1])) for score, index in pairs]  # a score, a parent and a token
        bar = sorted([entry[0] for entry in (*finished, *grown)], reverse=True)[:beam][-1]
        grown = [entry for entry in grown if entry[0] >= bar]
        finished = [entry for entry in finished if entry[0] >= bar]
        finished += [(score, [*live[parent][1], token]) for score, parent, token in grown if token in grammar.ends]
        parents = [parent for _, parent, token in grown if token not in grammar.ends]
        live = [(score, [*live[parent][1], token]) for score, parent, token in grown if token not in grammar.ends]
        advance(len(inputs) * (1 if live else longest - done) / (longest - 1))
        if not live:
            break
    return sorted(finished, reverse=True)
