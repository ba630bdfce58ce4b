"""Read a corpus's gold column: the one place where class numbers meet the names that a file or the user gives them."""

import json
from collections.abc import Sequence
from contextlib import suppress

from toolkit.corpus.inputs import Input
from toolkit.corpus.source import Source
from toolkit.task.answers import Answers, ClassNames, has_names
from toolkit.task.template import find_field

# Only rows that `toolkit sample --for-label` drew have this field. Their checker may answer "none" for any other label.
LABEL_FIELD = "sample_for_label"


def stored_class_names(file: Input, field: str) -> Sequence[str]:
    """Return any names that the `datasets` library stored for a column of a Parquet file or a table."""
    if not file.is_file or file.format not in ("parquet", "table"):
        return ()
    import pyarrow as pa
    import pyarrow.parquet as pq

    # Metadata of another shape names no classes, and the reader of rows reports a file that is damaged.
    with (
        suppress(pa.ArrowException, OSError, LookupError, TypeError, ValueError, RecursionError),
        file.open() as opened,
    ):
        metadata = pq.read_schema(opened).metadata if file.format == "parquet" else opened.metadata
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        feature = find_field(features, field)
        if isinstance(feature, list):
            feature = feature[0]
        elif "feature" in feature:  # a column of lists
            feature = feature["feature"]
        if feature["_type"] == "ClassLabel":
            return [str(name) for name in feature["names"]]
    return ()


class GoldColumn:
    """Gives the `Answers` that read each file's gold values. Files of one corpus may number their classes differently.

    Args:
        field: The column's name.
        answers: What counts as an answer to the task.
        source: The corpus, or None for rows from Python.
        class_names: The user's names for the class numbers, which come before those in a file.

    Raises:
        UsageError: `class_names` does not suit the task.
    """

    def __init__(
        self, field: str, answers: Answers, source: Source | None = None, class_names: ClassNames | None = None
    ) -> None:
        self.field = field
        self._answers = answers.with_class_names(class_names) if has_names(class_names) else answers
        self._by_file: dict[str, Answers] = {}
        by_names: dict[tuple[str, ...], Answers] = {}
        for file in source.files if source and not has_names(class_names) else ():
            if names := tuple(stored_class_names(file, field)):
                if names not in by_names:
                    by_names[names] = answers.with_stored_names(names)
                self._by_file[file.name] = by_names[names]
        if source and len(source.files) == 1 and by_names:
            (self._answers,) = by_names.values()  # The rows of a lone file do not name it.

    def answers_for(self, file: str) -> Answers:
        """Return the reader of the gold values in the rows whose `file` is this."""
        return self._by_file.get(file, self._answers)
