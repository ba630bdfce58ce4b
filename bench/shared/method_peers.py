"""Multi-mask decoding, filling and in-context learning in torch, written with care.

Each batches all its rows by length, runs the head only where it is needed, and shares whatever passes it can. With
`stock`, a masked LM is called as it comes, which runs its head at every position.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers

from bench.shared import peers
from bench.shared.data import Rows
from toolkit import Task
from toolkit_export.source import locate

Peer = Callable[[Rows, int], list[str]]  # rows and a token budget to labels


def _load(name: str, kind: Any) -> tuple[Any, Any]:
    folder = locate(name)
    model = kind.from_pretrained(folder, dtype=peers.CPU_DTYPE).eval()
    return transformers.AutoTokenizer.from_pretrained(folder), model


def _batches(ids: list[list[int]], budget: int) -> Iterator[tuple[list[int], torch.Tensor, torch.Tensor]]:
    for rows, batch in peers.by_length(ids, budget, pad=1):
        yield rows, torch.from_numpy(batch["input_ids"]), torch.from_numpy(batch["attention_mask"])


def _at_masks(
    model: Any, mask_id: int, ids: list[list[int]], budget: int, stock: bool
) -> Iterator[tuple[int, torch.Tensor]]:
    """Each sequence's log-probabilities at its masks."""
    head = getattr(model, "lm_head", None) or model.cls
    for rows, batch, attention in _batches(ids, budget):
        masks = batch == mask_id
        logits = model(batch, attention).logits[masks] if stock else head(model.base_model(batch, attention)[0][masks])
        logs = logits.float().log_softmax(-1)
        yield from zip(rows, logs.split(masks.sum(1).tolist()), strict=True)


def max_first(name: str, template: str, labels: list[str], stock: bool) -> Peer:
    tokenizer, model = _load(name, transformers.AutoModelForMaskedLM)
    mask, words = tokenizer.mask_token_id, [tokenizer.encode(" " + word, add_special_tokens=False) for word in labels]

    @torch.inference_mode()
    def label(rows: Rows, budget: int) -> list[str]:
        prompts = tokenizer([template.format(**row, label=tokenizer.mask_token) for row in rows])["input_ids"]
        scores = np.zeros((len(rows), len(words)))
        todo = {(row, word): (mask,) * len(words[word]) for row in range(len(rows)) for word in range(len(words))}
        while todo:
            sharing: dict[tuple[int, tuple[int, ...]], list[int]] = {}
            for (row, word), slot in todo.items():
                sharing.setdefault((row, slot), []).append(word)
            states, todo = list(sharing), {}
            ids = [[*prompts[r][: (at := prompts[r].index(mask))], *slot, *prompts[r][at + 1 :]] for r, slot in states]
            for state, logs in _at_masks(model, mask, ids, budget, stock):
                row, slot = states[state]
                places, logs = [at for at, token in enumerate(slot) if token == mask], logs.numpy()
                for word in sharing[row, slot]:
                    log, at = max((logs[line, words[word][at]], at) for line, at in enumerate(places))
                    scores[row, word] += log
                    if len(places) > 1:
                        todo[row, word] = (*slot[:at], words[word][at], *slot[at + 1 :])
        return [labels[best] for best in scores.argmax(axis=1)]

    return label


def fill(name: str, templates: dict[str, str], by: str, stock: bool) -> Peer:
    tokenizer, model = _load(name, transformers.AutoModelForMaskedLM)

    @torch.inference_mode()
    def label(rows: Rows, budget: int) -> list[str]:
        ids = tokenizer([templates[row[by]].format(**row, label=tokenizer.mask_token) for row in rows])["input_ids"]
        best = {
            row: logs[0].topk(5).indices.tolist()
            for row, logs in _at_masks(model, tokenizer.mask_token_id, ids, budget, stock)
        }
        return [tokenizer.decode(best[row][0]).strip() for row in range(len(rows))]

    return label


def in_context(name: str, prefix: str, query: str, labels: list[str]) -> Peer:
    tokenizer, model = _load(name, transformers.AutoModelForCausalLM)
    words = model.lm_head.weight[[tokenizer.encode(" " + word, add_special_tokens=False)[0] for word in labels]].float()

    @torch.inference_mode()
    def label(rows: Rows, budget: int) -> list[str]:
        whole = tokenizer([prefix + query.format(**row) for row in rows])["input_ids"]
        shared = len(tokenizer.encode(prefix.rstrip()))
        cache, best = model.base_model(torch.tensor([whole[0][:shared]])).past_key_values, np.empty(len(rows), int)
        for chosen, batch, attention in _batches([ids[shared:] for ids in whole], budget):
            past = copy.deepcopy(cache)
            past.batch_repeat_interleave(len(chosen))
            states = model.base_model(batch, past_key_values=past)[0][torch.arange(len(chosen)), attention.sum(1) - 1]
            best[chosen] = (states.float() @ words.T).argmax(1)
        return [labels[at] for at in best]

    return label


def torch_peer(task: Task, dtype: torch.dtype = peers.CPU_DTYPE) -> Peer:
    """The peer that suits a task. Only one that scores single tokens or entailment takes `dtype`."""
    if not task.labels:
        return fill(task.model, task.template, task.template_by, stock=False)
    problem = peers.Problem(task)
    if not problem.nli and any(" " in word for word in problem.words):
        phrases = max_first(task.model, problem.template, problem.words, stock=False)
        names = dict(zip(problem.words, problem.names, strict=True))
        return lambda rows, budget: [names[word] for word in phrases(rows, budget)]
    scores = peers.torch_sorted(problem, dtype)
    return lambda rows, budget: [problem.names[at] for at in scores([row["text"] for row in rows], budget).argmax(1)]
