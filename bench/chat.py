"""An instruction-tuned model in its chat format: accuracy against plain prompts, parity and speed against torch.

python -m bench chat accuracy sst2/test.jsonl trec/test.jsonl emotion/test.jsonl --rows 100
python -m bench chat parity trec/test.jsonl
python -m bench chat speed trec/test.jsonl --model HuggingFaceTB/SmolLM2-1.7B-Instruct
"""

import random
import resource
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import typer

from bench.shared.data import Rows, label_names, read_rows
from bench.shared.measuring import timed, timed_call
from bench.shared.metrics import agreement
from bench.shared.report import print_table
from toolkit import Labeler, Task
from toolkit.api.bundles import load_task
from toolkit.scoring.chat import DEFAULT_INSTRUCTION
from toolkit_export.source import locate

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FITTING_ROWS = 140  # With fewer, a plan does not use int8.

app = typer.Typer()


def sample_of(corpus: Path, count: int) -> Rows:
    return random.Random(0).sample(read_rows(corpus), count)


def prompt_around_text(tokenizer: Any, labels: list[str]) -> tuple[str, str]:
    """What transformers writes before and after a row's text and its leading space, in the default chat prompt."""
    listed = "".join(f"\n- {label}" for label in labels)
    message = {"role": "user", "content": f"{DEFAULT_INSTRUCTION}{listed}\n\nText: <row>"}
    written = tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False)
    before, after = written.split(" <row>")
    return before, f"{after}Category:"


@app.command()
def accuracy(corpora: list[Path], model: str = MODEL, rows: int = 100) -> None:
    """Label a seeded sample of each corpus from its labels' names, in fp32, with the chat template and without."""
    engines: dict[Any, Any] = {}

    def measure(corpus: Path, chat: bool) -> float:
        sample = sample_of(corpus, rows)
        assets = load_task(Task(model=model, labels=label_names(corpus), chat=chat))._replace(engines=engines)
        found = [prediction.label for prediction in Labeler(assets, exact=True).label(sample)]
        return agreement(found, [row["label"] for row in sample])

    def line(chat: bool) -> list[str]:
        shares = [measure(corpus, chat) for corpus in corpora]
        return ["chat" if chat else "plain", *(f"{share:.1%}" for share in [*shares, fmean(shares)])]

    print_table([f"{rows} rows each", *(corpus.parent.name for corpus in corpora), "mean"], map(line, (True, False)))


@app.command()
def parity(corpus: Path, model: str = MODEL, rows: int = 4) -> None:
    """Compare the labels' log-probabilities with those of transformers in fp32. Each label must be one token."""
    labels = label_names(corpus)
    texts = [row["text"] for row in sample_of(corpus, rows)]
    predictions = list(Labeler.from_task(Task(model=model, labels=labels, calibration="none"), exact=True).label(texts))
    found = np.log([[prediction.scores[label] for label in labels] for prediction in predictions])

    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(locate(model))
    reference = transformers.AutoModelForCausalLM.from_pretrained(locate(model), dtype=torch.float32)
    before, after = prompt_around_text(tokenizer, labels)
    words = [token for label in labels for (token,) in [tokenizer.encode(f" {label}", add_special_tokens=False)]]
    with torch.inference_mode():
        prompts = [tokenizer.encode(f"{before} {text}{after}", add_special_tokens=False) for text in texts]
        logits = torch.stack([reference(torch.tensor([ids]), logits_to_keep=1).logits[0, -1, words] for ids in prompts])
    print(f"Largest difference on {rows} rows: {np.abs(found - logits.log_softmax(-1).numpy()).max():.2g}")


@app.command()
def speed(corpus: Path, model: str = MODEL, rows: int = 64, peer_rows: int = 32, budget: int = 512) -> None:
    """Time rows under a plan that other rows were fitted on, and then torch with a cached prefix."""
    labels = label_names(corpus)
    sample = sample_of(corpus, FITTING_ROWS + rows)
    timed_rows = sample[FITTING_ROWS:]
    labeler = Labeler.from_task(Task(model=model, labels=labels, calibration="none"), device="cpu")
    plan = labeler.fit(sample[:FITTING_ROWS])
    seconds, found = timed_call(lambda: [prediction.label for prediction in labeler.label(timed_rows, plan=plan)])
    rate = rows / seconds
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"toolkit: {rate:.2f} rows/s in {plan.precision} ({plan.reason or 'with reruns'}), peak {peak:.1f} GB")
    labeler = None  # This frees its graphs before the peer loads.

    import transformers

    from bench.shared import method_peers, peers

    before, after = prompt_around_text(transformers.AutoTokenizer.from_pretrained(locate(model)), labels)
    peer = method_peers.in_context(model, before, " {text}" + after, labels)
    peer(timed_rows[:1], budget)
    # The peer computes its prefix in each call, so the time of a call with one row is taken off.
    fixed_seconds = timed(peer, timed_rows[:1], budget)
    seconds, theirs = timed_call(peer, timed_rows[:peer_rows], budget)
    peer_rate = (peer_rows - 1) / (seconds - fixed_seconds)
    print(f"{peers.TORCH}: {peer_rate:.2f} rows/s, with {agreement(theirs, found):.0%} of the same labels")
    print(f"toolkit against {peers.TORCH}: {rate / peer_rate:.2f}x")
