"""Results that are kept in bench/out, so that a long benchmark goes on where it stopped. Delete one to measure anew."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from bench.shared.data import CHECKOUT
from toolkit.backends.base import OutputMemo
from toolkit.backends.replay import SampleCache
from toolkit.pipeline.group import PredictorGroup
from toolkit.pipeline.predictor import Predictor

OUT = CHECKOUT / "bench" / "out"


def kept_path(name: str) -> Path:
    """Return where a file or a folder of that name is kept."""
    OUT.mkdir(exist_ok=True)
    return OUT / name


def remember(name: str, result: object) -> None:
    kept_path(f"{name}.json").write_text(json.dumps(result))


def recalled(name: str) -> Any:
    """Return a kept result, or None."""
    path = kept_path(f"{name}.json")
    return json.loads(path.read_text()) if path.exists() else None


def remembered(name: str, job: Callable[..., Any], *arguments: object) -> Any:
    """Return a job's kept result. The job is run only if there is none."""
    if recalled(name) is None:
        remember(name, job(*arguments))
    return recalled(name)


@contextmanager
def _memo_for(predictor: Predictor) -> Iterator[OutputMemo]:
    """Yield a memo around a running predictor's backend, and then keep its outputs."""
    digests = {role: export.digest for role, export in predictor.assets.exports.items()}
    store = SampleCache(predictor.backend, digests, kept_path("outputs.sqlite"))
    memo = OutputMemo(predictor.backend, load=store.load)
    try:
        yield memo
    finally:
        store.save(memo)


@contextmanager
def stored_outputs() -> Iterator[None]:
    """Within the block, no predictor runs a sequence that any has run before."""
    run_one, run_group = Predictor.running, PredictorGroup.running

    @contextmanager
    def one_with_memo(predictor: Predictor) -> Iterator[Predictor]:
        with run_one(predictor) as running, _memo_for(running) as memo:
            yield predictor.on(memo)

    @contextmanager
    def group_with_memos(group: PredictorGroup) -> Iterator[PredictorGroup]:
        with run_group(group) as running, ExitStack() as stack:
            yield group.on([stack.enter_context(_memo_for(predictor)) for predictor in running.predictors])

    with patch.object(Predictor, "running", one_with_memo), patch.object(PredictorGroup, "running", group_with_memos):
        yield
