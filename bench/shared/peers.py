"""Other ways to get the same labels: each peer runs the stock model, in batches of similar length."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from bench.shared.data import read_rows, texts_of, write_scores
from toolkit import Task
from toolkit.backends.devices import allowed_cores
from toolkit.train.hardware import has_bf16
from toolkit_export import versions  # noqa: F401  # It lets transformers 4 import DeBERTa under torch 2.16.
from toolkit_export.families.decoder import MODEL_TYPES
from toolkit_export.source import locate

# What a peer needs beside torch, by the first word of its name.
LIBRARIES = {"Optimum": ["optimum"], "ONNX": ["optimum"], "OpenVINO": ["openvino", "optimum"]}

# torch emulates bf16 on a processor that lacks it, many times more slowly than it runs fp32.
CPU_DTYPE, TORCH = (torch.bfloat16, "torch bf16") if has_bf16(torch.device("cpu")) else (torch.float32, "torch fp32")
Batch = dict[str, np.ndarray]
Run = Callable[[list[Batch]], list[np.ndarray]]  # batches to each one's outputs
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


def run_sorted(run: Run, ids: list[list[int]], budget: int, pad: int, step: int) -> np.ndarray:
    """Run sequences in batches `by_length`, and return their outputs in the order given."""
    rows, batches = zip(*by_length(ids, budget, pad, step), strict=True)
    return np.concatenate(run(list(batches))).astype(float)[np.argsort(np.concatenate(rows))]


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
        self.causal = transformers.AutoConfig.from_pretrained(self.folder).model_type in MODEL_TYPES
        self.hypothesis = self.template.partition("{sep}")[2].replace("{label}", "{}")

    def model(self, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
        kind = transformers.AutoModelForSequenceClassification if self.nli else transformers.AutoModelForMaskedLM
        if self.causal:
            kind = transformers.AutoModelForCausalLM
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
        if self.causal:
            return [self.template.partition(" {label}")[0].replace("{text}", text) for text in texts]
        return [self.template.replace("{label}", self.tokenizer.mask_token).replace("{text}", text) for text in texts]

    def encode(self, texts: list[str]) -> list[list[int]]:
        if not self.nli:
            return self.tokenizer(self.prompts(texts))["input_ids"]
        return self.encode_pairs([(text, word) for text in texts for word in self.words])

    def encode_pairs(self, pairs: list[tuple[str, str]]) -> list[list[int]]:
        """Tokenise each text with the hypothesis of a label's word."""
        pairs = [(text, self.hypothesis.format(word)) for text, word in pairs]
        return self.tokenizer(pairs, truncation="only_first", max_length=512)["input_ids"]

    def output_positions(self, input_ids: np.ndarray) -> np.ndarray:
        """The flat position of each row's mask, or for a causal model of its last token."""
        if not self.causal:
            return np.flatnonzero(input_ids == self.tokenizer.mask_token_id)
        lengths = (input_ids != self.tokenizer.pad_token_id).sum(axis=1)
        return np.arange(len(input_ids)) * input_ids.shape[1] + lengths - 1

    def pick(self, logits: Any, input_ids: np.ndarray) -> Any:
        if not self.nli:
            logits = logits.reshape(-1, logits.shape[-1])[self.output_positions(input_ids)]
        return logits[:, self.columns]

    def sorted_peer(self, run: Run, step: int = 1) -> Peer:
        def score(texts: list[str], budget: int) -> np.ndarray:
            logits = run_sorted(run, self.encode(texts), budget, self.tokenizer.pad_token_id, step)
            return torch.tensor(logits.reshape(len(texts), -1)).softmax(1).numpy()

        return score

    def label_file(self, peer: Peer, setting: int, corpus: Path, output: Path) -> None:
        rows = read_rows(corpus)
        write_scores(output, rows, self.names, peer(texts_of(rows), setting))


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
            picked.append(problem.pick(model(**inputs).logits, batch["input_ids"]))
        return [logits.float().cpu().numpy() for logits in picked]

    return problem.sorted_peer(run, step=1 if device == "cpu" else 8)


def half_precision(device: str) -> torch.dtype:
    """fp16 on a GPU. A CPU is slow in fp16, and keeps fp32."""
    return torch.float32 if device == "cpu" else torch.float16


def _torch_run(body: Any, device: str, compiler: str | None, finish: Callable[[Any, Batch], torch.Tensor]) -> Run:
    """Run a model, and `finish` on its first output. The host waits only for the last batch."""
    is_causal = body.config.model_type in MODEL_TYPES
    if compiler:
        body = torch.compile(body, dynamic=True, backend=compiler)

    @torch.inference_mode()
    def run(batches: list[Batch]) -> list[np.ndarray]:
        outputs = []
        for batch in batches:
            inputs = {name: _on(device, values) for name, values in batch.items()}
            if is_causal:  # No token sees the padding on its right, and without a mask torch takes flash attention.
                inputs = {"input_ids": inputs["input_ids"], "use_cache": False}
            outputs.append(finish(body(**inputs)[0], batch))
        return [output.float().cpu().numpy() for output in outputs]

    return run


def _on(device: str, values: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(values).to(device, non_blocking=True)


def _picked_run(problem: Problem, dtype: torch.dtype, device: str, compiler: str | None) -> Run:
    model = problem.model(dtype).to(device)
    columns = _on(device, np.array(problem.columns))
    if problem.nli:
        return _torch_run(model, device, compiler, lambda logits, _: logits[:, columns])
    head = getattr(model, "lm_head", None) or torch.nn.Sequential(model.head, model.decoder)

    def finish(states: torch.Tensor, batch: Batch) -> torch.Tensor:
        return head(states.flatten(0, 1)[_on(device, problem.output_positions(batch["input_ids"]))])[:, columns]

    return _torch_run(model.base_model, device, compiler, finish)


def torch_picked(problem: Problem, dtype: torch.dtype, device: str, compiler: str | None = None) -> Peer:
    """As `torch_sorted`, but a language model's head reads one position. `compiler` is for `torch.compile`."""
    return problem.sorted_peer(_picked_run(problem, dtype, device, compiler), step=8)


def torch_shortlisted(
    problem: Problem, encoder: Path, passes: float, dtype: torch.dtype, device: str, compiler: str | None = None
) -> Peer:
    """The adaptive method's work without its fitting: an encoder pass for each row, and `passes` NLI passes a row.

    The NLI model scores the pairs of a row and a label whose cosine is closest to that row's best.
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)

    def pool(states: torch.Tensor, batch: Batch) -> torch.Tensor:
        sums = (states * _on(device, batch["attention_mask"])[..., None]).sum(dim=1, dtype=torch.float32)
        return torch.nn.functional.normalize(sums)

    model = transformers.AutoModel.from_pretrained(encoder, dtype=dtype).eval().to(device)
    embed = _torch_run(model, device, compiler, pool)
    entail = _picked_run(problem, dtype, device, compiler)

    def score(texts: list[str], budget: int) -> np.ndarray:
        ids = tokenizer([*texts, *problem.words], truncation=True, max_length=512)["input_ids"]
        vectors = run_sorted(embed, ids, budget, tokenizer.pad_token_id, 8)
        logits = 100 * vectors[: len(texts)] @ vectors[len(texts) :].T
        ranked = np.sort(logits, axis=1)
        # The best label's distance is taken to the runner-up, so the two are scored together.
        gaps = ranked[:, -1:] - np.minimum(logits, ranked[:, -2:-1])
        closest = np.argsort(gaps, axis=None, kind="stable")[: round(passes * len(texts))]
        rows, labels = np.unravel_index(closest, gaps.shape)
        if len(rows):
            pairs = [(texts[row], problem.words[label]) for row, label in zip(rows, labels, strict=True)]
            found = run_sorted(entail, problem.encode_pairs(pairs), budget, problem.tokenizer.pad_token_id, 8)
            logits[rows, labels] += found[:, 0] - found.min()
        return torch.tensor(logits).softmax(1).numpy()

    return score


def installed(names: Iterable[str], *also: str) -> list[str]:
    """Return the peers that suit this CPU and have their libraries, and those in `also`. Say which are left out."""
    found = []
    for name in names:
        needed = [*also, *LIBRARIES.get(name.split()[0].rstrip(","), [])]
        if lacking := [library for library in needed if not find_spec(library)]:
            print(f"{name} is left out: it needs {lacking[0]}. See bench/requirements-peers.txt.", file=sys.stderr)
        elif name == "torch bf16" and name != TORCH:
            print(f"{name} is left out: this processor has no such instructions.", file=sys.stderr)
        else:
            found.append(name)
    return found


def use_all_cores() -> None:
    """Give torch the cores that toolkit takes, whatever OMP_NUM_THREADS says."""
    torch.set_num_threads(allowed_cores())


def _optimum_class(problem: Problem) -> Any:
    from optimum import onnxruntime as ort

    return ort.ORTModelForSequenceClassification if problem.nli else ort.ORTModelForMaskedLM


def _stock_export(problem: Problem, scratch: Path) -> Path:
    """Return the folder of Optimum's plain ONNX export, which is made once for all the peers that start from it."""
    if not (folder := scratch / "stock").exists():
        _optimum_class(problem).from_pretrained(problem.folder, export=True).save_pretrained(folder)
    return folder


def optimum(problem: Problem, scratch: Path, int8: bool) -> Peer:
    from optimum import onnxruntime as ort

    kind = _optimum_class(problem)
    stock, folder = kind.from_pretrained(_stock_export(problem, scratch)), scratch / f"optimum-{int8}"
    if int8:
        settings = ort.AutoQuantizationConfig.avx512_vnni(is_static=False, per_channel=True)
        ort.ORTQuantizer.from_pretrained(stock).quantize(settings, folder)
    else:
        # Shape inference on DeBERTa's graph did not end within ten minutes.
        settings = ort.AutoOptimizationConfig.O2(disable_shape_inference=problem.nli)
        ort.ORTOptimizer.from_pretrained(stock).optimize(settings, folder)
    model = kind.from_pretrained(folder, file_name=next(folder.glob("*.onnx")).name)
    return problem.sorted_peer(lambda batches: [problem.pick(model(**b).logits, b["input_ids"]) for b in batches])


def openvino(problem: Problem, scratch: Path, hint: str) -> Peer:
    """OpenVINO in bf16, or in fp32 on a processor without that.

    The model is converted from ONNX. OpenVINO's reader of torch needs `torch.jit.trace`, which torch has dropped.
    """
    import openvino as ov

    converted = ov.convert_model(_stock_export(problem, scratch) / "model.onnx")
    takes_types = any("token_type_ids" in port.names for port in converted.inputs)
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
            types = {"token_type_ids": np.zeros_like(batch["input_ids"])} if takes_types else {}
            queue.start_async(batch | types, at)
        queue.wait_all()
        return [results[at] for at in range(len(batches))]

    return problem.sorted_peer(run)
