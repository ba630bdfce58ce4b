"""A sentence encoder alone: its speed beside each CPU back end of sentence-transformers, and its scores' calibration.

    python -m bench.encoders speed corpus.jsonl --peers FOLDER
    python -m bench.encoders scale agnews/train.jsonl trec/train.jsonl

A corpus has the fields `text` and `label`. FOLDER holds the peers, which need an older transformers than toolkit's:

    pip install --target FOLDER --no-deps -r bench/requirements-encoders.txt

They run in a child process. Loading and embedding the labels are not timed, and fitting toolkit's tiers is. Each peer
first gets its best batch size. Agreement is with sentence-transformers on torch in fp32. The converted models are kept
in FOLDER.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from bench.common import agreement, label_names, labels_in, print_table, read_rows, setting, timed, write_rows

app = typer.Typer()
MODEL = "intfloat/e5-base-v2"
LOGIT_RANGES = (12, 16, 20, 25, 30, 40)
FAITHFUL = 0.99
BATCH_SIZES = (16, 64)
TRIAL_ROWS = 128
CALIBRATION_ROWS = 48  # for OpenVINO's int8
REFERENCE = "torch fp32"
ONNX = {"provider": "CPUExecutionProvider"}
# Each peer's back end, and the arguments of its model.
PEERS: dict[str, tuple[str, dict[str, Any]]] = {
    REFERENCE: ("torch", {}),
    "torch bf16": ("torch", {"dtype": "bfloat16"}),
    "ONNX": ("onnx", ONNX | {"file_name": "onnx/model.onnx"}),
    "ONNX O3": ("onnx", ONNX | {"file_name": "onnx/model_O3.onnx"}),
    "ONNX int8": ("onnx", ONNX | {"file_name": "onnx/model_qint8_avx512_vnni.onnx"}),
    "OpenVINO": ("openvino", {"file_name": "openvino/openvino_model.xml"}),
    "OpenVINO int8": ("openvino", {"file_name": "openvino/openvino_model_qint8_quantized.xml"}),
}


def convert(checkpoint: str, folder: Path, texts: list[str]) -> None:
    """Save the model in every form that sentence-transformers offers, unless that is done already."""
    import sentence_transformers as st

    def lacks(name: str) -> bool:
        return not (folder / PEERS[name][1]["file_name"]).exists()

    if lacks("ONNX int8"):
        model = st.SentenceTransformer(checkpoint, backend="onnx", model_kwargs=ONNX | {"export": True})
        model.save_pretrained(str(folder))
        st.export_optimized_onnx_model(model, "O3", str(folder))
        st.export_dynamic_quantized_onnx_model(model, "avx512_vnni", str(folder))
    if lacks("OpenVINO int8"):
        import openvino

        # OpenVINO's own export from torch needs `torch.jit.trace`, which torch no longer has.
        converted = openvino.convert_model(folder / PEERS["ONNX"][1]["file_name"])
        openvino.save_model(converted, folder / PEERS["OpenVINO"][1]["file_name"], compress_to_fp16=False)
        model = st.SentenceTransformer(str(folder), backend="openvino", model_kwargs=dict(PEERS["OpenVINO"][1]))
        with tempfile.TemporaryDirectory() as calibration:
            write_rows(Path(calibration, "train.jsonl"), ({"text": text} for text in texts))
            data = {"dataset_config_name": "default", "dataset_split": "train", "column_name": "text"}
            st.export_static_quantized_openvino_model(model, None, str(folder), dataset_name=calibration, **data)


def time_peers(checkpoint: str, prompt: str, names: list[str], converted: str, scratch: str) -> None:
    """In the child process: label scratch/corpus.jsonl with each peer, and write the seconds to scratch."""
    from sentence_transformers import SentenceTransformer

    corpus = Path(scratch, "corpus.jsonl")
    texts = [row["text"] for row in read_rows(corpus, TRIAL_ROWS)]
    convert(checkpoint, Path(converted), [prompt + text for text in texts[:CALIBRATION_ROWS]])

    def label_file(embed: Any, label_vectors: np.ndarray, output: Path) -> None:
        rows = read_rows(corpus)
        for row, cosines in zip(rows, embed([row["text"] for row in rows]) @ label_vectors.T, strict=True):
            scores = dict(zip(names, cosines.tolist(), strict=True))
            row.update(pred_label=names[cosines.argmax()], pred_score=float(cosines.max()), pred_scores=scores)
        write_rows(output, rows)

    seconds = {}
    for name, (backend, arguments) in PEERS.items():
        folder = checkpoint if backend == "torch" else converted
        model = SentenceTransformer(folder, device="cpu", backend=backend, model_kwargs=dict(arguments))
        encode = partial(model.encode, prompt=prompt, normalize_embeddings=True)
        if name == REFERENCE:  # Every peer gets the labels' vectors in fp32, as toolkit does.
            words = [label.replace("_", " ") for label in names]
            label_vectors = encode(words) + encode([f"This is about {word}." for word in words])
            label_vectors /= np.linalg.norm(label_vectors, axis=1, keepdims=True)
        encode(texts[:8])
        embed = min((partial(encode, batch_size=size) for size in BATCH_SIZES), key=lambda job: timed(job, texts))
        seconds[name] = timed(label_file, embed, label_vectors, Path(scratch, f"{name}.jsonl"))
    Path(scratch, "seconds.json").write_text(json.dumps(seconds))


@app.command()
def speed(corpus: Path, peers: Annotated[Path, typer.Option()], model: str = MODEL, rows: int = 2000) -> None:
    """Time each way to label the corpus, file to file."""
    from toolkit import Labeler
    from toolkit_export.cache import cached_export
    from toolkit_export.source import locate

    names = label_names(corpus)
    chosen = read_rows(corpus, rows)
    prompt = cached_export(model).manifest.prompt
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        source = write_rows(scratch / "corpus.jsonl", chosen)
        arguments = [str(locate(model)), prompt, names, str(peers / "models" / Path(model).name), folder]
        child = "import json, sys, bench.encoders; bench.encoders.time_peers(*json.load(sys.stdin))"
        search_path = os.pathsep.join([str(peers), *sys.path])
        environment = os.environ | {"PYTHONPATH": search_path, "HF_HUB_OFFLINE": "1"}
        environment.pop("OMP_NUM_THREADS", None)  # The peers get every core, as toolkit does.
        subprocess.run([sys.executable, "-c", child], input=json.dumps(arguments).encode(), env=environment, check=True)
        seconds = json.loads((scratch / "seconds.json").read_text())

        for name, exact in (("toolkit --exact", True), ("toolkit", False)):
            labeler = Labeler.from_labels(names, model=model, device="cpu", exact=exact)
            warm_up = [row["text"] for row in chosen[: 8 if exact else 2 * TRIAL_ROWS]]
            list(labeler.label(warm_up))  # This loads the graphs, and embeds the labels. No row's answer is kept.
            seconds[name] = timed(labeler.label_file, source, scratch / f"{name}.jsonl")
        reference = labels_in(scratch / f"{REFERENCE}.jsonl")
        agreed = {name: agreement(labels_in(scratch / f"{name}.jsonl"), reference) for name in seconds}

    fastest = min((name for name in PEERS if agreed[name] >= FAITHFUL), key=seconds.get)
    print(f"{model} on {len(chosen):,} rows of {corpus}, with {len(names)} labels. {setting('torch')}\n")
    print_table(
        ["", "rows/s", "labels equal to fp32's", f"against {fastest}"],
        [
            [name, f"{len(chosen) / taken:.1f}", f"{agreed[name]:.2%}", f"{seconds[fastest] / taken:.2f}x"]
            for name, taken in seconds.items()
        ],
    )


@app.command()
def scale(corpora: list[Path], model: str = MODEL, rows: int = 150) -> None:
    """Print the mean log loss over the corpora for each range of logits, and how far top scores exceed the accuracy."""
    from scipy.special import log_softmax

    from toolkit.backends.base import MAIN
    from toolkit.backends.engine import Engine, OnnxBackend
    from toolkit.scoring import similarity
    from toolkit.scoring.embedding import Embedder, normalise
    from toolkit_export.cache import cached_export

    export = cached_export(model)
    embedder = Embedder(export, MAIN, windows=False, max_tokens=96)
    results = []  # [corpora, ranges, 2]
    with OnnxBackend(Engine.open(export, "cpu")) as backend:
        embed = partial(embedder.embed, backend=backend, precision="int8")
        unit = similarity.logit_scale(embedder, partial(backend.run, precision="fp32")) / similarity.LOGIT_RANGE
        for corpus in corpora:
            in_scope = [row for row in read_rows(corpus) if row["label"] not in ("oos", "out_of_scope")]
            names = sorted({row["label"] for row in in_scope})
            chosen = random.Random(0).sample(in_scope, rows)
            gold = np.array([names.index(row["label"]) for row in chosen])
            words = [name.replace("_", " ") for name in names]
            labels = normalise(embed(words) + embed([f"This is about {word}." for word in words]))
            cosines = embed([row["text"] for row in chosen]) @ labels.T
            accuracy = (cosines.argmax(axis=1) == gold).mean()
            by_range = log_softmax(np.multiply.outer(LOGIT_RANGES, unit * cosines), axis=2)
            losses = -by_range[:, np.arange(rows), gold].mean(axis=1)
            results.append(np.column_stack([losses, np.exp(by_range.max(axis=2)).mean(axis=1) - accuracy]))
    print_table(
        ["range", "log loss", "mean top score less accuracy, by corpus"],
        [
            [logit_range, f"{figures[:, 0].mean():.2f}", " ".join(f"{gap:+.2f}" for gap in figures[:, 1])]
            for logit_range, figures in zip(LOGIT_RANGES, np.swapaxes(results, 0, 1), strict=True)
        ],
    )


if __name__ == "__main__":
    app()
