"""What a run reads and writes."""

from collections.abc import Sequence
from typing import Any, Unpack

from toolkit.corpus.inputs import ReadOptions
from toolkit.corpus.output import Output, without_earlier_output
from toolkit.corpus.source import Source, StrPath
from toolkit.errors import UsageError
from toolkit.pipeline.checkpoint import has_checkpoint
from toolkit.storage import as_path, check_free

Corpus = StrPath | Sequence[StrPath]


class LabelJob:
    """What to read and write. Making one checks all that can be checked without a model.

    The arguments are those of `Labeler.label_file`.
    """

    def __init__(
        self,
        corpus: Corpus | Source,
        output: StrPath | None = None,
        *,
        output_format: str | None = None,
        text_field: str | None = None,
        limit: int | None = None,
        keep: Sequence[str] | None = None,
        prefix: str = "pred",
        scores: int | None = None,
        only: str | Sequence[str] | None = None,
        overwrite: bool = False,
        restart: bool = False,
        **reading: Unpack[ReadOptions],
    ) -> None:
        if limit is not None and limit < 1:
            raise UsageError(f"The limit is {limit}; it must be at least 1.")
        source = corpus if isinstance(corpus, Source) else Source(corpus, **reading)
        self.source = without_earlier_output(source) if output is None else source
        self.output = Output(self.source, None if output is None else as_path(output), output_format, bool(limit))
        self.text_field = text_field
        self.limit = limit
        self.keep = keep
        self.prefix = prefix
        self.scores = scores
        self.only = [only] if isinstance(only, str) else None if only is None else list(only)
        self.overwrite = overwrite
        self.restart = restart
        if not (self.output.is_stream or overwrite or has_checkpoint(self.output)):
            check_free(self.output.targets)

    def check_sampleable(self) -> None:
        """Raise UsageError if the corpus cannot be sampled for a certificate."""
        if not self.source.is_file:
            raise UsageError(
                f"--agreement samples the whole corpus first, and {self.source.name} can be read only once. Save it as "
                "a file, or make a student with `toolkit distill` and label the stream with that."
            )

    @property
    def identity(self) -> dict[str, Any]:
        """The job's settings that decide the output's rows, under names that a message can use."""
        return {
            "text field": self.text_field,
            "limit": self.limit,
            "kept fields": self.keep and list(self.keep),
            "prefix": self.prefix,
            "--scores setting": self.scores,
            "--only setting": self.only,
            "kind of output": "answers" if self.output.needs_input else "rows",
        }
