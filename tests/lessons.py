"""Tasks that a tiny model can learn in a few dozen steps: one word in each text gives its label away."""

import random

from toolkit.api.training import train_bundle

CUES = {"negative": "slow", "positive": "okay", "neutral": "about"}
FILLER = ["It", "was", "This", "example", "is", "Category"]
QUICK = {"steps": 120, "rate": 3e-3, "threads": 1, "device": "cpu"}


def sentence(chance, *cues):
    words = [*chance.choices(FILLER, k=chance.randint(1, 4)), *cues]
    chance.shuffle(words)
    return " ".join(words)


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
