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
