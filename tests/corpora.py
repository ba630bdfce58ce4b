"""Helpers for the tests of file formats, which need no model."""

import json

from toolkit.corpus.source import Source, module_for
from toolkit.corpus.spool import TemporaryRows


def fields_in(path, **reading):
    return [row.fields for row in Source(path, **reading).rows()]


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def extended(corpus, keep=None, label="good", prefix="pred", **reading):
    """Write a table's output, with the same answer for every row, and return its path."""
    answer = {f"{prefix}_label": label, f"{prefix}_score": 0.5}
    answers = saved(corpus.with_name("answers"), f"{json.dumps(answer)}\n" * len(fields_in(corpus, **reading)))
    (file,) = Source(corpus, **reading).files
    output = corpus.with_stem("out")
    module_for(file.format).extend(file, TemporaryRows(answers.read_bytes().splitlines(), answer, keep), output)
    return output
