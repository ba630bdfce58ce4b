"""The default sst2 run beside 150 steps of plain torch on the same examples. Loading and export are left out.

python -m bench.plain_steps sst2/train.jsonl
"""

import random
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from bench.common import SEEDS, print_table, read_rows, timed
from bench.fewshot import ROBERTA, task_named
from toolkit.api.training import train_bundle
from toolkit.train.splits import per_class
from toolkit_export.source import locate


def plain_seconds(rows: list[dict[str, str]]) -> float:
    tokenizer = transformers.AutoTokenizer.from_pretrained(locate(ROBERTA))
    model = transformers.AutoModelForMaskedLM.from_pretrained(locate(ROBERTA)).train()
    words, optimiser = tokenizer.encode(" terrible great")[1:-1], torch.optim.AdamW(model.parameters(), 1e-5)

    def steps() -> None:
        chance = random.Random(0)
        for _ in range(150):
            batch = chance.sample(rows, 8)
            inputs = tokenizer([row["text"] + " It was <mask>." for row in batch], padding=True, return_tensors="pt")
            logits = model(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id][:, words]
            gold = torch.tensor([int(row["label"] == "positive") for row in batch])
            torch.nn.functional.cross_entropy(logits, gold).backward()
            optimiser.step()
            optimiser.zero_grad()

    return timed(steps)


if __name__ == "__main__":
    rows = read_rows(path := Path(sys.argv[1]))
    drawn, _ = per_class(range(1, len(rows) + 1), [[row["label"]] for row in rows], 16, SEEDS[0])
    plain = plain_seconds([rows[at] for at in drawn])
    with tempfile.TemporaryDirectory() as folder:
        ours = train_bundle(task_named("roberta-sst2"), path, Path(folder) / "bundle", shots=16).seconds
    print_table(
        ["Plain torch, seconds", "toolkit, seconds", "Share"], [[f"{plain:.0f}", f"{ours:.0f}", f"{ours / plain:.2f}"]]
    )
