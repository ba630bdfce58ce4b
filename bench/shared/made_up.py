"""A tiny random model and endless texts, for measuring everything but the model."""

import random
import subprocess
import sys
from collections.abc import Iterator

WORDS = "the of a to in and said new for on that with as it by at from was has its will after over year".split()  # noqa: SIM905
TINY = """
import sys, toolkit
from tests import tiny
toolkit.export(toolkit.Task(model=str(tiny.save(sys.argv[1] + "/model", "bert", max_position_embeddings=512)),
                            labels=["good", "bad"]), sys.argv[1] + "/bundle")
"""


def bundle_named(name: str, folder: str) -> str:
    """The bundle's own folder, or for `tiny` a new one in `folder`."""
    if name != "tiny":
        return name
    subprocess.run([sys.executable, "-c", TINY, folder], check=True)
    return f"{folder}/bundle"


def made_up_texts(count: int, longest: int) -> Iterator[str]:
    chance = random.Random(0)
    return (" ".join(chance.choices(WORDS, k=chance.randint(3, longest))) for _ in range(count))
