"""`toolkit bench`."""

import dataclasses
import json
from typing import Annotated

from typer import Option

from toolkit.cli import options


def bench(
    corpus: options.Corpora,
    *,
    chosen: options.LabelTask,
    text_field: options.TextField = None,
    limit: Annotated[int | None, Option(min=1, help="Rows to time.  [default: enough to fill the device]")] = None,
    min_score: options.MinScore = None,
    hardware: options.Hardware,
    as_json: options.AsJson = False,
    quiet: options.Quiet = False,
    reading: options.ReadFlags,
) -> None:
    """Measure throughput on this machine.

    Labels a random sample at the default settings and with --exact, and reports both rates and their agreement.
    From those it estimates what the whole corpus would take, also by each way that would be quicker.
    """
    from toolkit import Labeler

    reading.source(corpus)  # A wrong path should not wait for a model to download.
    labeler = chosen.load(Labeler, min_score=min_score, **vars(hardware))
    result = labeler.bench(corpus, rows=limit, text_field=text_field, progress=not quiet, **vars(reading))
    print(json.dumps(dataclasses.asdict(result)) if as_json else result)
