"""Measure throughput on this machine and this corpus, with the agreement that goes with it."""

import tempfile
import time
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from toolkit.corpus.scan import ScanSettings, scan_corpus
from toolkit.corpus.source import Source, find_text_field
from toolkit.distillation.costs import Costs
from toolkit.distillation.forecast import fast_tier_sample
from toolkit.errors import ToolkitError, UsageError
from toolkit.pipeline.job import LabelJob
from toolkit.pipeline.predictor import Predictor
from toolkit.pipeline.run import check_sample, label_corpus
from toolkit.pipeline.summary import Summary
from toolkit.reporting import Printed, format_duration, format_summary
from toolkit.scoring.adaptive import why_not_default
from toolkit.scoring.entailment import Entailment
from toolkit.scoring.tier_fitting import sample_size
from toolkit.scoring.tiers import Plan
from toolkit.task.template import Unusable, Values

_USUAL_ROW_TOKENS = 32
_ADAPTIVE_PASSES = 2  # for a row, over both models
_ADAPTING_PASSES = 2000
_AGREEMENT = 0.98
_DEFERRED_SHARES = 0.5, 0.1  # Only teaching a student would tell the share, so the estimate is given for two.
_TAUGHT_ROWS = 8000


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
    adapting_seconds: float  # the part of those in which the adaptive method fits its head
    quicker_seconds: dict[str, float]  # what the corpus is estimated to take in other ways, by their descriptions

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
            "quicker": "\n".join(f"{format_duration(seconds)}  {way}" for way, seconds in self.quicker_seconds.items()),
        }
        return format_summary(lines)


def benchmark(
    predictor: Predictor, source: Source, rows: int | None, text_field: str | None, show_progress: bool
) -> Benchmark:
    """Label a random sample from file to file, at the default settings and in fp32. See `Labeler.bench`."""
    if not source.is_file:
        raise UsageError("A benchmark samples and counts the whole corpus, so it needs a file.")
    if rows is not None and rows < 1:
        raise UsageError(f"The sample has {rows} rows; it must have at least 1.")
    if rows is None:  # With fewer, a GPU would be timed mostly idle.
        filling_rows = predictor.device.window_tokens / _USUAL_ROW_TOKENS / predictor.method.scorer.cost
        rows = max(sample_size(predictor.method), int(filling_rows))
    started = time.perf_counter()
    scan = scan_corpus(source, ScanSettings(rows))
    scan_seconds = time.perf_counter() - started
    sampled = scan.parsed_sample(source)
    task = predictor.assets.task
    text_field = find_text_field(source, sampled, task.fields, text_field)
    read = task.reader(text_field)
    every_texts = [Unusable(row.problem) if row.fields is None else read(row.fields) for row in sampled]
    check_sample(source, sampled, every_texts)
    sample = [texts for texts in every_texts if not isinstance(texts, Unusable)]
    predictor = predictor.for_sample(sample)
    for engine in predictor.engines.values():
        engine.graph(engine.device.fast if engine.export.has(engine.device.kind, engine.device.fast) else "fp32")
    started = time.perf_counter()
    with predictor.running() as running:
        head = predictor.assets.head or running.fit_head(sample, running.backend)
    adapting_seconds = time.perf_counter() - started  # This does not grow with the corpus, so it is no part of a rate.
    summaries: list[Summary] = []
    answers = []
    with tempfile.TemporaryDirectory() as folder:
        sample_file = Path(folder, "sample.jsonl")  # The runs read this, so that the corpus is scanned only once.
        sample_file.write_bytes(b"".join(row.raw.rstrip() + b"\n" for row in sampled if row.fields is not None))
        for exact in (False, True) if sample else ():
            timed = copy(predictor)
            timed.assets = predictor.assets._replace(head=head, open_models=None)
            timed.config = msgspec.structs.replace(
                predictor.config, exact=exact, agreement=None, student=None, ray=None
            )
            job = LabelJob(sample_file, Path(folder, f"{exact}.jsonl"), text_field=text_field, keep=[])
            summaries += label_corpus({job.prefix: timed}, job, show_progress).values()
            labelled = map(msgspec.json.decode, job.output.path.read_bytes().splitlines())
            answers.append([row for row in labelled if "pred_error" not in row])
    if not any(answers):
        raise ToolkitError(f"{source.name} has no rows that can be scored. Benchmark on a corpus with text in it.")
    default = summaries[0]
    is_regression = default.tally.total is not None
    pairs = list(zip(*answers, strict=True))
    measure = "pred_label" if is_regression else "pred_score"
    rate, exact_rate = (run.tally.rows / (run.seconds - run.scan_seconds) for run in summaries)
    fixed_seconds = scan_seconds + adapting_seconds
    quicker = _quicker_ways(running, default.plan, sample, scan.rows)
    return Benchmark(
        device=str(predictor.device),
        rows=default.tally.rows,
        rows_per_second=rate,
        exact_rows_per_second=exact_rate,
        agreement=None if is_regression else float(np.mean([a["pred_label"] == b["pred_label"] for a, b in pairs])),
        mean_difference=float(np.mean([abs(a[measure] - b[measure]) for a, b in pairs])),
        tiers={tier: count / len(pairs) for tier, count in default.tally.tiers.items()},
        corpus_rows=scan.rows,
        corpus_seconds=fixed_seconds + scan.rows / rate,
        adapting_seconds=adapting_seconds,
        quicker_seconds={way: fixed_seconds + work / rate for way, work in quicker.items()},
    )


def _quicker_ways(predictor: Predictor, plan: Plan, sample: Sequence[Values], rows: int) -> dict[str, float]:
    """Return the counted work of each way that beats a default run on so many rows, in rows of such a run."""
    scorer = predictor.method.with_head(plan.head).scorer
    work = {}
    if plan.head:
        work[f"--model {predictor.assets.task.encoder} (the encoder alone; less accurate)"] = rows / scorer.cost
    elif isinstance(scorer, Entailment) and not why_not_default(predictor.assets.task):
        work["no --model (the adaptive method)"] = (rows * _ADAPTIVE_PASSES + _ADAPTING_PASSES) / scorer.cost
    if predictor.could_use_student:
        costs = Costs.of(predictor.cascade(plan), predictor.assets.export, sample)
        student_work = costs.linear_fit + rows * costs.linear_row
        tested = fast_tier_sample(1 - _AGREEMENT) * costs.exact
        for deferred in _DEFERRED_SHARES:
            way = f"--agreement {_AGREEMENT}, if its student can take {1 - deferred:.0%} of the rows"
            work[way] = student_work + _TAUGHT_ROWS + tested + rows * deferred
        work["toolkit distill, then its student (no promise of agreement)"] = student_work + _TAUGHT_ROWS
    return {way: own for way, own in sorted(work.items(), key=lambda item: -item[1]) if own < rows}
