"""What `label` and `fill` return: an iterator that a notebook shows as a table."""

from collections import deque
from collections.abc import Generator, Iterator
from itertools import islice

from toolkit.pipeline.predictor import Texts
from toolkit.scoring.decisions import Prediction
from toolkit.task.template import Unusable

_ROWS_SHOWN = 20
_CHARACTERS_SHOWN = 200


class Predictions(Iterator[Prediction]):
    """Each row's `Prediction`, lazily and in order. Showing the next ones in a notebook does not use them up."""

    def __init__(self, answered: Generator[tuple[Texts, Prediction]]) -> None:
        self._answered = answered
        self._shown: deque[tuple[Texts, Prediction]] = deque()
        self._error: BaseException | None = None  # that ended the work while rows were being shown

    def __next__(self) -> Prediction:
        if self._error and not self._shown:
            raise self._error
        return (self._shown.popleft() if self._shown else next(self._answered))[1]

    def close(self) -> None:
        """Stop the work on the remaining rows."""
        self._shown.clear()
        self._answered.close()

    def _repr_html_(self) -> str:
        from toolkit.display import result_html

        try:
            self._shown.extend(islice(self._answered, _ROWS_SHOWN + 1 - len(self._shown)))
        except BaseException as error:  # A generator that has failed would otherwise seem to have no more rows.
            self._error = error
            raise
        rows = [
            [_excerpt(texts), *prediction.cells().values()] for texts, prediction in islice(self._shown, _ROWS_SHOWN)
        ]
        note = f"These are the first {_ROWS_SHOWN} rows." if len(self._shown) > _ROWS_SHOWN else ""
        return result_html(rows, header=["text", "label", "score"], note=note)


def _excerpt(texts: Texts) -> str:
    text = "" if isinstance(texts, Unusable) else " | ".join(texts)
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}…"
