"""What cross-validation says about a linear model, and about the labels that it was trained on."""

from dataclasses import dataclass

from toolkit.evaluation.cells import one_line
from toolkit.evaluation.results import written
from toolkit.evaluation.tables import TextTable, as_text
from toolkit.scoring.certificate import Share, worst_classes
from toolkit.task.answers import NONE_OF_THESE

_SUSPECTS_SHOWN = 15
_TEXT_WIDTH = 70


@dataclass(frozen=True)
class Suspect:
    """A row whose label the other rows contradict.

    Attributes:
        file: The row's file, where the examples are in several.
        line: The row's line, or its number among rows from Python.
        text: The start of its text, on one line.
        given: Its label, or for multi-label a list. Of probabilities, these are the likeliest.
        predicted: What a model that had not seen the row answered.
        score: That model's highest probability.
    """

    file: str
    line: int
    text: str
    given: str | list[str]
    predicted: str | list[str]
    score: float


@dataclass(frozen=True)
class HeldOut:
    """How each training row was labelled by a model that had not seen it.

    Attributes:
        folds: The number of folds.
        accuracy: The share of rows that got their own label, or for multi-label exactly their own labels.
        micro_f1: For multi-label, the F1 over all labels.
        recall: For each label that has rows, the share of them that got it.
        suspects: Up to 1,000 rows whose labels are likeliest to be wrong, the likeliest first.
    """

    folds: int
    accuracy: Share
    micro_f1: float | None
    recall: dict[str, Share]
    suspects: list[Suspect]

    def lines(self) -> dict[str, str]:
        """Return its lines of the closing summary, by their headings."""
        figures = f"accuracy {self.accuracy}, by {self.folds}-fold cross-validation"
        if self.micro_f1 is not None:
            figures += f"\nmicro F1 {self.micro_f1:.1%}; accuracy needs all of a row's labels right"
        recall = {one_line(name): share for name, share in self.recall.items()}
        return {"held out": figures, "recall": worst_classes(recall)}

    def suspects_table(self) -> str:
        """Return the first suspects as a table for a terminal, or an empty string if there are none."""
        rows = [
            [
                f"{suspect.file}:{suspect.line}" if suspect.file else str(suspect.line),
                written(suspect.given, NONE_OF_THESE),
                written(suspect.predicted),
                _shortened(suspect.text),
                f"{suspect.score:.2f}",
            ]
            for suspect in self.suspects[:_SUSPECTS_SHOWN]
        ]
        note = ""
        if len(self.suspects) > len(rows):
            note = f"The bundle's training/training.json has the lines of {len(self.suspects):,} such rows."
        header = ["line", "given", "predicted", "text", "score"]
        return as_text([TextTable("The labels likeliest to be wrong", header, rows, note, 4)]) if rows else ""


def _shortened(text: str) -> str:
    return text if len(text) <= _TEXT_WIDTH else f"{text[: _TEXT_WIDTH - 1]}…"
