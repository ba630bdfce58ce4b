"""The methods in plain torch, one row at a time, sharing no code with toolkit."""

from functools import cache

import numpy as np
import torch
import transformers


@cache
def load(folder, kind):
    return transformers.AutoTokenizer.from_pretrained(folder), kind.from_pretrained(folder).eval()


@torch.no_grad()
def vocabulary_logits(folder, prompt):
    """At the place of `_` in the prompt."""
    tokenizer, model = load(folder, transformers.AutoModelForMaskedLM)
    inputs = tokenizer(prompt.replace("_", tokenizer.mask_token), return_tensors="pt")
    return model(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id][0].double().numpy()


def token(folder, word):
    (only,) = load(folder, transformers.AutoModelForMaskedLM)[0].encode(word, add_special_tokens=False)
    return only


def cloze_logits(folder, prompt, words):
    """`words` has a list for each label."""
    logits = vocabulary_logits(folder, prompt)
    return np.array([np.mean([logits[token(folder, word)] for word in label]) for label in words])


@torch.no_grad()
def class_logits(folder, *texts, **options):
    tokenizer, model = load(folder, transformers.AutoModelForSequenceClassification)
    return model(**tokenizer(*texts, return_tensors="pt", **options)).logits[0].double().numpy()


def softmax(logits):
    return torch.tensor(logits).softmax(-1).numpy()


def scores(predictions):
    return np.array([list(prediction.scores.values()) for prediction in predictions])


def masked(folder):
    return load(folder, transformers.AutoModelForMaskedLM)


@torch.no_grad()
def _slot_logs(model, before, slot, after):
    ids = torch.tensor([before + slot + after])
    return model(ids).logits[0, len(before) : len(before) + len(slot)].double().log_softmax(-1)


def _around_slot(tokenizer, prompt):
    ids = tokenizer.encode(prompt.replace("_", tokenizer.mask_token))
    at = ids.index(tokenizer.mask_token_id)
    return ids[:at], ids[at + 1 :]


def phrase_score(folder, prompt, word, decoding="max-first", masks=None):
    tokenizer, model = masked(folder)
    (before, after), tokens = _around_slot(tokenizer, prompt), tokenizer.encode(word, add_special_tokens=False)
    slot, todo, total = [tokenizer.mask_token_id] * (masks or len(tokens)), list(range(len(tokens))), 0.0
    while todo:
        logs = _slot_logs(model, before, slot, after)
        if decoding == "one-pass":
            return sum(logs[at, tokens[at]].item() for at in todo)
        at = todo[0] if decoding == "left-to-right" else max(todo, key=lambda at: logs[at, tokens[at]])
        total, slot[at] = total + logs[at, tokens[at]].item(), tokens[at]
        todo.remove(at)
    return total


def fill(folder, prompt, top_k, max_length=1):
    """The best answers as text, with their probabilities."""
    tokenizer, model = masked(folder)
    (before, after), mask, answers = _around_slot(tokenizer, prompt), tokenizer.mask_token_id, []
    for length in range(1, max_length + 1):
        beams = [(0.0, [mask] * length)]
        for _ in range(length):
            grown = []
            for score, slot in beams:
                logs = _slot_logs(model, before, slot, after)
                logs[:, tokenizer.all_special_ids] = -torch.inf
                at = max((at for at in range(length) if slot[at] == mask), key=lambda at: logs[at].max())
                for log, token in zip(*logs[at].topk(top_k), strict=True):
                    grown.append((score + log.item(), [*slot[:at], token.item(), *slot[at + 1 :]]))
            beams = sorted(grown, reverse=True)[:top_k]
        answers += beams
    decode = tokenizer.backend_tokenizer.decode
    return {decode(slot).strip(): np.exp(score) for score, slot in sorted(answers, reverse=True)[:top_k]}


@torch.no_grad()
def continuation_score(folder, prompt, word):
    tokenizer, model = load(folder, transformers.AutoModelForCausalLM)
    start, ids = len(tokenizer.encode(prompt)), tokenizer.encode(prompt + word)
    logs = model(torch.tensor([ids])).logits[0].double().log_softmax(-1)
    return sum(logs[at - 1, ids[at]].item() for at in range(start, len(ids)))


@torch.no_grad()
def embedding(folder, text):
    tokenizer, model = load(folder, transformers.AutoModel)
    return torch.nn.functional.normalize(model(**tokenizer(text, return_tensors="pt"))[0][0].mean(0), dim=0).numpy()


@torch.no_grad()
def sentence_vectors(folder, texts, pooling="mean"):
    """A sentence encoder's unit vectors, from one text at a time."""
    tokenizer, model = load(folder, transformers.AutoModel)
    states = [model(**tokenizer(text, return_tensors="pt"))[0][0] for text in texts]
    pooled = torch.stack([state.mean(dim=0) if pooling == "mean" else state[0] for state in states])
    return torch.nn.functional.normalize(pooled).numpy()
