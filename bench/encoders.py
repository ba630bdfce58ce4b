"""A sentence encoder alone, beside each CPU back end of sentence-transformers.

python -m bench encoders speed corpus.jsonl

A corpus has the fields `text` and `label`. The folder of the peers in bench/requirements-peers.txt goes on PYTHONPATH.

Loading and embedding the labels are not timed, and fitting toolkit's tiers is. Each peer first gets its best batch
size. Agreement is with sentence-transformers on torch in fp32, or where that is not installed with `toolkit --exact`.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from bench.shared import peers
from bench.shared.data import label_names, labels_in, read_rows, texts_of, write_rows, write_scores
from bench.shared.measuring import timed
from bench.shared.metrics import agreement
from bench.shared.report import EXACT, Speed, print_speeds, setting
from bench.shared.results import kept_path
from toolkit import Labeler
from toolkit_export.cache import cached_export
from toolkit_export.source import locate

app = typer.Typer()
MODEL = "intfloat/e5-base-v2"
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


def convert(checkpoint: str, folder: Path, names: list[str], texts: list[str]) -> None:
    """Save the model in the forms that the named peers load, unless that is done already."""
    import sentence_transformers as st

    def lacks(name: str) -> bool:
        return name in names and not (folder / PEERS[name][1]["file_name"]).exists()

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


def time_peers(names: list[str], model: str, labels: list[str], corpus: Path, converted: Path) -> dict[str, float]:
    """Return each peer's seconds to label the corpus. Its output is written beside the corpus, under its name."""
    from sentence_transformers import SentenceTransformer

    checkpoint = str(locate(model, encoder=True))
    prompt = cached_export(model).manifest.prompt
    texts = texts_of(read_rows(corpus, TRIAL_ROWS))
    convert(checkpoint, converted, names, [prompt + text for text in texts[:CALIBRATION_ROWS]])

    def label_file(embed: Any, label_vectors: np.ndarray, output: Path) -> None:
        rows = read_rows(corpus)
        write_scores(output, rows, labels, embed(texts_of(rows)) @ label_vectors.T)

    seconds = {}
    for name in names:
        backend, arguments = PEERS[name]
        folder = checkpoint if backend == "torch" else str(converted)
        peer = SentenceTransformer(folder, device="cpu", backend=backend, model_kwargs=dict(arguments))
        encode = partial(peer.encode, prompt=prompt, normalize_embeddings=True)
        if name == REFERENCE:  # Every peer gets the labels' vectors in fp32, as toolkit does.
            words = [label.replace("_", " ") for label in labels]
            label_vectors = encode(words) + encode([f"This is about {word}." for word in words])
            label_vectors /= np.linalg.norm(label_vectors, axis=1, keepdims=True)
        encode(texts[:8])
        embed = min((partial(encode, batch_size=size) for size in BATCH_SIZES), key=lambda job: timed(job, texts))
        seconds[name] = timed(label_file, embed, label_vectors, corpus.with_stem(name))
    return seconds


@app.command()
def speed(
    corpus: Path,
    model: str = MODEL,
    rows: int = 2000,
    converted: Annotated[Path | None, typer.Option(help="Where the peers' models are kept, or else bench/out.")] = None,
) -> None:
    """Time each way to label the corpus, file to file."""
    peers.use_all_cores()
    names = peers.installed(PEERS, "sentence_transformers")
    labels = label_names(corpus)
    chosen = read_rows(corpus, rows)
    converted = (converted or kept_path("converted")) / Path(model).name
    with tempfile.TemporaryDirectory() as folder:
        source = write_rows(Path(folder, "corpus.jsonl"), chosen)
        seconds = time_peers(names, model, labels, source, converted) if names else {}
        for name, exact in ((EXACT, True), ("toolkit", False)):
            labeler = Labeler.from_labels(labels, model=model, device="cpu", exact=exact)
            warm_up = texts_of(chosen[: 8 if exact else 2 * TRIAL_ROWS])
            list(labeler.label(warm_up))  # This loads the graphs, and embeds the labels. No row's answer is kept.
            seconds[name] = timed(labeler.label_file, source, source.with_stem(name))
        found = {name: labels_in(source.with_stem(name)) for name in seconds}

    reference = found[REFERENCE if names else EXACT]
    speeds = {
        name: Speed(rows=len(chosen), rate=len(chosen) / taken, agreed=agreement(found[name], reference))
        for name, taken in seconds.items()
    }
    print(f"{model} on {corpus}, with {len(labels)} labels. {setting('torch', 'sentence-transformers', 'openvino')}\n")
    print_speeds(speeds, names or [EXACT])
