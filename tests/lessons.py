"""Tasks that a tiny model can learn in a few dozen steps: one word in each text gives its label away."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch

from tests import oracle
from toolkit import Labeler
from toolkit.api.training import train_bundle
from toolkit.train.job import load_network

CUES = {"negative": "slow", "positive": "okay", "neutral": "about"}
FILLER = ["It", "was", "This", "example", "is", "Category"]
QUICK = {"steps": 120, "rate": 3e-3, "threads": 1, "device": "cpu"}


def sentence(chance, *cues):
    words = [*chance.choices(FILLER, k=chance.randint(1, 4)), *cues]
    chance.shuffle(words)
    return " ".join(["It", *words])


def examples(count, seed=0, names=("negative", "positive")):
    chance = random.Random(seed)
    labels = [names[at % len(names)] for at in range(count)]
    return [{"text": sentence(chance, CUES[label]), "label": label} for label in labels]


def accuracy(predictions, rows, gold="label"):
    return sum(p.label == row[gold] for p, row in zip(predictions, rows, strict=True)) / len(rows)


def train(task, rows, folder, **options):
    """The bundle, and the checkpoint in it."""
    bundle = train_bundle(task, rows, folder / "bundle", **QUICK | options).bundle
    return bundle, str(bundle / "training" / "checkpoint")


def labelled(bundle, rows):
    return list(Labeler.from_bundle(bundle, exact=True).label(rows))


def assert_scores(predictions, expected):
    assert oracle.scores(predictions) == pytest.approx(np.array(expected), abs=1e-3)


def network_of(folder, **head):
    network = load_network("tiny", Path(folder), torch.device("cpu"), **head)
    network.bf16 = False
    return network
