"""`toolkit bench`."""

import dataclasses
import json
from typing import Annotated

from typer import Option

from toolkit.cli import options, running


@options.reads_rows
def bench(
    corpus: options.Corpora,
    labels: options.Labels = None,
    label: options.Label = None,
    model: options.ModelName = None,
    template: options.Template = None,
    multi_label: options.MultiLabel = False,
    none_label: options.NoneLabel = None,
    task: options.TaskFile = None,
    bundle: options.BundleFolder = None,
    text_field: options.TextField = None,
    limit: Annotated[int | None, Option(min=1, help="Rows to time.  [default: enough to fill the device]")] = None,
    min_score: options.MinScore = None,
    device: options.DeviceName = "auto",
    threads: options.Threads = None,
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
    quiet: options.Quiet = False,
    *,
    reading: options.Reading,
) -> None:
    """Measure throughput on this machine.

    Labels a random sample at the default settings and with --exact, and reports both rates and their agreement.
    """
    from toolkit.api import Labeler
    from toolkit.corpus.source import Source

    options.be_quiet(quiet)
    Source(corpus, **reading)  # A wrong path should not wait for a model to download.
    settings = running.task_keys(labels, label, model, template, multi_label, none_label)
    labeler = running.load(
        Labeler, bundle, task, settings, {"device": device, "threads": threads, "min_score": min_score}
    )
    result = labeler.bench(corpus, rows=limit, text_field=text_field, progress=not quiet, **reading)
    print(json.dumps(dataclasses.asdict(result)) if as_json else result)
