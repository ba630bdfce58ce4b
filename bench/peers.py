"""Other ways to get the same labels: each peer runs the stock model, in batches of similar length."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from bench.common import read_rows, write_rows
from toolkit import Task
from toolkit_export.source import locate

warnings.simplefilter("ignore")

Batch = dict[str, np.ndarray]
# Texts and a batch setting to each text's scores.
Peer = Callable[[list[str], int], np.ndarray]


def by_length(ids: list[list[int]], budget: int, pad: int, step: int = 1) -> Iterator[tuple[list[int], Batch]]:
    """Sorted batches with about `budget` tokens in each, and widths rounded up to a multiple of `step`."""
    order = sorted(range(len(ids)), key=lambda at: -len(ids[at]))
    start = 0
    while start < len(order):
        width = -(-len(ids[order[start]]) // step) * step
        rows = order[start : start + max(budget // width, 1)]
        padded = np.array([ids[row] + [pad] * (width - len(ids[row])) for row in rows])
        mask = np.arange(width) < np.array([[len(ids[row])] for row in rows])
        yield rows, {"input_ids": padded, "attention_mask": mask.astype(np.int64)}
        start += len(rows)


@dataclass
class Problem:
    """A task with one template over `{text}`, one word per label and no calibration, as transformers sees it."""

    task: Task

    def __post_init__(self) -> None:
        labels = self.task.labels
        self.names = list(labels)
        self.words = [str(word) for word in (labels.values() if isinstance(labels, dict) else labels)]
        self.template = str(self.task.template)
        self.nli = "{sep}" in self.template
        self.folder = locate(self.task.model)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder)
        self.hypothesis = self.template.partition("{sep}")[2].replace("{label}", "{}")

    def model(self, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
        kind = transformers.AutoModelForSequenceClassification if self.nli else transformers.AutoModelForMaskedLM
        return kind.from_pretrained(self.folder, dtype=dtype, **options).eval()

    @cached_property
    def targets(self) -> list[str]:
        return [" " * (not self.template.startswith("{label}")) + word for word in self.words]

    @cached_property
    def columns(self) -> list[int]:
        if self.nli:
            classes = transformers.AutoConfig.from_pretrained(self.folder).id2label
            return [at for at, name in classes.items() if name == "entailment"]
        return [self.tokenizer.encode(word, add_special_tokens=False)[0] for word in self.targets]

    def prompts(self, texts: list[str]) -> list[str]:
        return [self.template.replace("{label}", self.tokenizer.mask_token).replace("{text}", text) for text in texts]

    def encode(self, texts: list[str]) -> list[list[int]]:
        if not self.nli:
            return self.tokenizer(self.prompts(texts))["input_ids"]
        pairs = [(text, self.hypothesis.format(word)) for text in texts for word in self.words]
        return self.tokenizer(pairs, truncation="only_first", max_length=512)["input_ids"]

    def pick(self, logits: Any, input_ids: Any) -> Any:
        return (logits if self.nli else logits[input_ids == self.tokenizer.mask_token_id])[:, self.columns]

    def sorted_peer(self, run: Callable[[list[Batch]], list[np.ndarray]], step: int = 1) -> Peer:
        def score(texts: list[str], budget: int) -> np.ndarray:
            ids = self.encode(texts)
            rows, batches = zip(*by_length(ids, budget, self.tokenizer.pad_token_id, step), strict=True)
            logits = np.empty((len(ids), len(self.columns)))
            logits[np.concatenate(rows)] = np.concatenate(run(list(batches)))
            return torch.tensor(logits.reshape(len(texts), -1)).softmax(1).numpy()

        return score

    def label_file(self, peer: Peer, setting: int, corpus: Path, output: Path) -> None:
        rows = read_rows(corpus)
        for row, scores in zip(rows, peer([row["text"] for row in rows], setting), strict=True):
            table = dict(zip(self.names, scores.tolist(), strict=True))
            row.update(pred_label=self.names[scores.argmax()], pred_score=float(scores.max()), pred_scores=table)
        write_rows(output, rows)


def pipeline(problem: Problem, dtype: torch.dtype = torch.float32, device: str = "cpu") -> Peer:
    kind = "zero-shot-classification" if problem.nli else "fill-mask"
    pipe = transformers.pipeline(kind, problem.model(dtype), tokenizer=problem.tokenizer, device=device)

    def score(texts: list[str], batch_size: int) -> np.ndarray:
        order = np.argsort([len(text) for text in texts])
        ordered = [texts[at] for at in order]
        if problem.nli:
            answers = pipe(ordered, problem.words, hypothesis_template=problem.hypothesis, batch_size=batch_size)
            found = [[a["scores"][a["labels"].index(word)] for word in problem.words] for a in answers]
        else:
            tokens = problem.tokenizer.convert_ids_to_tokens(problem.columns)
            answers = pipe(problem.prompts(ordered), targets=tokens, top_k=len(tokens), batch_size=batch_size)
            found = [[{c["token"]: c["score"] for c in a}[column] for column in problem.columns] for a in answers]
        scores = np.array(found)[np.argsort(order)]
        return scores / scores.sum(axis=1, keepdims=True)

    return score


def torch_sorted(problem: Problem, dtype: torch.dtype, device: str = "cpu") -> Peer:
    """The stock model, in sorted batches."""
    model = problem.model(dtype).to(device)

    @torch.inference_mode()
    def run(batches: list[Batch]) -> list[np.ndarray]:
        picked = []
        for batch in batches:
            inputs = {name: torch.from_numpy(value).to(device) for name, value in batch.items()}
            picked.append(problem.pick(model(**inputs).logits, inputs["input_ids"]))
        return [logits.float().cpu().numpy() for logits in picked]

    return problem.sorted_peer(run, step=1 if device == "cpu" else 8)


def half_precision(device: str) -> torch.dtype:
    """fp16 on a GPU. A CPU is slow in fp16, and keeps fp32."""
    return torch.float32 if device == "cpu" else torch.float16


def torch_picked(problem: Problem, dtype: torch.dtype, device: str, compiler: str | None = None) -> Peer:
    """As `torch_sorted`, but a RoBERTa's head reads only the mask, and the host waits only for the last batch.

    `compiler` names a back end of `torch.compile`.
    """
    model = problem.model(dtype).to(device)
    body = model if problem.nli else model.base_model
    if compiler:
        body = torch.compile(body, dynamic=True, backend=compiler)

    def on_device(values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(device, non_blocking=True)

    columns = on_device(np.array(problem.columns))

    @torch.inference_mode()
    def run(batches: list[Batch]) -> list[np.ndarray]:
        picked = []
        for batch in batches:
            output = body(**{name: on_device(values) for name, values in batch.items()})[0]
            if not problem.nli:
                masks = np.flatnonzero(batch["input_ids"] == problem.tokenizer.mask_token_id)
                output = model.lm_head(output.flatten(0, 1)[on_device(masks)])
            picked.append(output[:, columns])
        return [logits.float().cpu().numpy() for logits in picked]

    return problem.sorted_peer(run, step=8)


def optimum(problem: Problem, scratch: Path, int8: bool) -> Peer:
    from optimum import onnxruntime as ort

    kind = ort.ORTModelForSequenceClassification if problem.nli else ort.ORTModelForMaskedLM
    if not (scratch / "stock").exists():
        kind.from_pretrained(problem.folder, export=True).save_pretrained(scratch / "stock")
    stock, folder = kind.from_pretrained(scratch / "stock"), scratch / f"optimum-{int8}"
    if int8:
        settings = ort.AutoQuantizationConfig.avx512_vnni(is_static=False, per_channel=True)
        ort.ORTQuantizer.from_pretrained(stock).quantize(settings, folder)
    else:
        # Shape inference on DeBERTa's graph did not end within ten minutes.
        settings = ort.AutoOptimizationConfig.O2(disable_shape_inference=problem.nli)
        ort.ORTOptimizer.from_pretrained(stock).optimize(settings, folder)
    model = kind.from_pretrained(folder, file_name=next(folder.glob("*.onnx")).name)
    return problem.sorted_peer(lambda batches: [problem.pick(model(**b).logits, b["input_ids"]) for b in batches])


def openvino(problem: Problem, hint: str) -> Peer:
    import openvino as ov

    _, batch = next(by_length(problem.encode(["a b", "c"]), 99, problem.tokenizer.pad_token_id))
    example = {name: torch.tensor(value) for name, value in batch.items()}
    converted = ov.convert_model(problem.model(torchscript=True), example_input=example)
    compiled = ov.compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": "bf16", "PERFORMANCE_HINT": hint})

    def run(batches: list[Batch]) -> list[np.ndarray]:
        results: dict[int, np.ndarray] = {}
        queue = ov.AsyncInferQueue(compiled)
        queue.set_callback(
            lambda request, at: results.update(
                {at: problem.pick(request.get_output_tensor(0).data, batches[at]["input_ids"])}
            )
        )
        for at, batch in enumerate(batches):
            queue.start_async(batch, at)
        queue.wait_all()
        return [results[at] for at in range(len(batches))]

    return problem.sorted_peer(run)
