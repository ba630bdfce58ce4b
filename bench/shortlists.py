"""What shortlists save a language model with many labels of several tokens, in counted work.

    python -m bench.shortlists corpus.jsonl --model distilbert/distilgpt2 --agreement 0.95

The corpus has the fields `text` and `label`. Work is the tokens that the model reads, with a token in fp32 counted at
its usual cost in int8 tokens. That of a default run is measured on `--sample` rows, whose labels are also compared.
"""

from pathlib import Path

import typer

from bench.common import agreement as share_equal
from bench.common import counted_work, label_names, print_table, read_rows
from toolkit import Labeler
from toolkit.backends.engine import OnnxBackend


def main(
    corpus: Path, model: str = "distilbert/distilgpt2", agreement: float = 0.95, rows: int = 3080, sample: int = 300
) -> None:
    texts = [row["text"] for row in read_rows(corpus, rows)]
    names = label_names(corpus)
    default = Labeler.from_labels(names, model=model, device="cpu")
    plan = default.fit(texts)
    with counted_work(OnnxBackend) as work:
        expected = list(default.label(texts[-sample:], plan=plan))
        default_work = sum(work) / sample
        work.clear()
        certified = Labeler.from_labels(names, model=model, device="cpu", agreement=agreement, student="linear")
        found = list(certified.label(texts))

    equal = share_equal([answer.label for answer in found[-sample:]], [answer.label for answer in expected])
    scored = sum(len(answer.scores) for answer in found if answer.by != "student") / len(found)
    print(f"{model} on {len(texts):,} rows of {corpus}, with {len(names)} labels. The default runs {plan.precision}.\n")
    print_table(
        ["", "work a row", "labels scored a row", "rows by the student", "labels equal to the default's"],
        [
            ["default", f"{default_work:.0f}", len(names), "", ""],
            [
                f"--agreement {agreement}",
                f"{sum(work) / len(texts):.0f}",
                f"{scored:.1f}",
                f"{sum(answer.by == 'student' for answer in found) / len(found):.1%}",
                f"{equal:.1%} of {sample}",
            ],
        ],
    )


if __name__ == "__main__":
    typer.run(main)
