"""Measure throughput on this machine and this corpus, with the agreement that goes with it."""

import tempfile
from copy import copy
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from toolkit.corpus.source import Source
from toolkit.errors import ToolkitError, UsageError
from toolkit.pipeline.job import LabelJob
from toolkit.pipeline.predictor import Predictor
from toolkit.pipeline.run import label_corpus
from toolkit.pipeline.summary import Summary
from toolkit.reporting import Printed, format_duration, format_summary
from toolkit.scoring.tier_fitting import sample_size

_USUAL_ROW_TOKENS = 32


@dataclass(frozen=True)
class Benchmark(Printed):
    """What `toolkit bench` measured. It prints as the command's table."""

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
        lines = {
            "device": self.device,
            "sample": f"{self.rows:,} rows",
            "default": f"{self.rows_per_second:,.1f} rows/s ({tiers})",
            "--exact": f"{self.exact_rows_per_second:,.1f} rows/s",
            "agreement": f"{agreement}mean difference {self.mean_difference:.4f}",
            "corpus": f"{self.corpus_rows:,} rows in about {format_duration(self.corpus_seconds)}",
        }
        return format_summary(lines)


def benchmark(
    predictor: Predictor, source: Source, rows: int | None, text_field: str | None, show_progress: bool
) -> Benchmark:
    """Label a random sample from file to file, at the default settings and in fp32. See `Labeler.bench`."""
    if not source.is_file:
        raise UsageError("A benchmark reads its input twice, so it needs a file.")
    if rows is None:  # With fewer, a GPU would be timed mostly idle.
        filling_rows = predictor.device.window_tokens / _USUAL_ROW_TOKENS / predictor.method.scorer.cost
        rows = max(sample_size(predictor.method), int(filling_rows))
    for engine in predictor.engines.values():
        engine.graph(engine.device.fast if engine.export.has(engine.device.kind, engine.device.fast) else "fp32")
    summaries: list[Summary] = []
    answers = []
    with tempfile.TemporaryDirectory() as folder:
        for exact in (False, True):
            timed = copy(predictor)
            timed.config = msgspec.structs.replace(
                predictor.config, exact=exact, agreement=None, student=None, ray=None
            )
            job = LabelJob(source, Path(folder) / f"{exact}.jsonl", text_field=text_field, limit=rows, keep=[])
            summaries += label_corpus({job.prefix: timed}, job, show_progress).values()
            labelled = map(msgspec.json.decode, job.output.path.read_bytes().splitlines())
            answers.append([row for row in labelled if "pred_error" not in row])
    if not answers[0]:
        raise ToolkitError(f"{source.name} has no rows that can be scored. Benchmark on a corpus with text in it.")
    default = summaries[0]
    is_regression = default.tally.total is not None
    pairs = list(zip(*answers, strict=True))
    measure = "pred_label" if is_regression else "pred_score"
    rate, exact_rate = (run.tally.rows / (run.seconds - run.scan_seconds) for run in summaries)
    return Benchmark(
        device=str(predictor.device),
        rows=default.tally.rows,
        rows_per_second=rate,
        exact_rows_per_second=exact_rate,
        agreement=None if is_regression else float(np.mean([a["pred_label"] == b["pred_label"] for a, b in pairs])),
        mean_difference=float(np.mean([abs(a[measure] - b[measure]) for a, b in pairs])),
        tiers={tier: count / len(pairs) for tier, count in default.tally.tiers.items()},
        corpus_rows=default.corpus_rows,
        corpus_seconds=default.scan_seconds + default.corpus_rows / rate,
    )
