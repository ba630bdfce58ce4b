"""Measure throughput on this machine and this corpus, with the agreement that goes with it."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from toolkit.corpus.output import Output
from toolkit.corpus.source import Source
from toolkit.errors import ToolkitError, UsageError
from toolkit.jobs.label import LabelJob, label_file
from toolkit.jobs.model import Model
from toolkit.jobs.summary import clock


@dataclass(frozen=True)
class Benchmark:
    device: str
    rows: int
    rows_per_second: float
    exact_rows_per_second: float
    agreement: float | None  # the share of answers equal to fp32's; None for regression
    mean_difference: float  # from fp32, in the top score or a regression's value
    tiers: dict[str, float]
    corpus_rows: int
    corpus_seconds: float  # expected, at the default settings

    def __str__(self) -> str:
        agreement = "" if self.agreement is None else f"{self.agreement:.2%} of answers equal, "
        tiers = ", ".join(f"{tier} {share:.1%}" for tier, share in self.tiers.items())
        return (
            f"device     {self.device}\n"
            f"sample     {self.rows:,} rows\n"
            f"default    {self.rows_per_second:,.1f} rows/s ({tiers})\n"
            f"--exact    {self.exact_rows_per_second:,.1f} rows/s\n"
            f"agreement  {agreement}mean difference {self.mean_difference:.4f}\n"
            f"corpus     {self.corpus_rows:,} rows in about {clock(self.corpus_seconds)}"
        )


def benchmark(model: Model, source: Source, rows: int | None, text_field: str | None, show_progress: bool) -> Benchmark:
    """Label a random sample from file to file, at the default settings and in fp32."""
    if not source.is_file:
        raise UsageError("A benchmark reads its input twice, so it needs a file.")
    device = model.engine.device
    # Enough rows for about a window, or else a GPU would be timed mostly idle.
    rows = max(model.sample_size, int(device.window_tokens / 32 / model.method.scorer.cost)) if rows is None else rows
    model.engine.graph(device.fast)
    summaries, answers = [], []
    with tempfile.TemporaryDirectory() as folder:
        for exact in (False, True):
            job = LabelJob(source, Output(source, Path(folder) / f"{exact}.jsonl"), text_field, rows, keep=[])
            summaries.append(label_file(replace(model, exact=exact, agreement=None), job, show_progress))
            labelled = map(msgspec.json.decode, job.output.path.read_bytes().splitlines())
            answers.append([row for row in labelled if "pred_error" not in row])
    default = summaries[0]
    if not answers[0]:
        raise ToolkitError(f"{source.name} has no rows that can be scored. Benchmark on a corpus with text in it.")
    numeric = default.tally.total is not None
    pairs = list(zip(*answers, strict=True))
    measure = "pred_label" if numeric else "pred_score"
    rate, exact_rate = (run.tally.rows / (run.seconds - run.survey_seconds) for run in summaries)
    return Benchmark(
        device=str(device),
        rows=default.tally.rows,
        rows_per_second=rate,
        exact_rows_per_second=exact_rate,
        agreement=None if numeric else float(np.mean([a["pred_label"] == b["pred_label"] for a, b in pairs])),
        mean_difference=float(np.mean([abs(a[measure] - b[measure]) for a, b in pairs])),
        tiers={tier: count / len(pairs) for tier, count in default.tally.tiers.items()},
        corpus_rows=default.corpus_rows,
        corpus_seconds=default.survey_seconds + default.corpus_rows / rate,
    )
