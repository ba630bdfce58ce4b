"""A Ray cluster of two nodes on loopback, beside a single process with as many threads.

python -m bench.cluster BUNDLE corpus.jsonl            # the overhead; choose a corpus that takes five minutes
python -m bench.cluster BUNDLE corpus.jsonl --kill     # also a run in which one node is killed
"""

import filecmp
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import typer

from bench.common import print_table, setting
from bench.made_up import bundle_named
from toolkit.corpus.output import list_parts
from toolkit.pipeline.ray_setup import PRIVATE_NODE, private_nodes


@contextmanager
def two_nodes(cores: int = 1) -> Iterator[tuple[str, Callable[[], None]]]:
    """The cluster's address, and a function that kills its second node."""
    with patch.dict(os.environ, RAY_AUTH_TOKEN=secrets.token_hex()), private_nodes():
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            _, second = (cluster.add_node(num_cpus=cores, **PRIVATE_NODE) for _ in range(2))
            yield cluster.address, partial(cluster.remove_node, second, allow_graceful=False)
        finally:
            cluster.shutdown()


def label(
    output: Path, *arguments: object, midway: Callable[[], None] | None = None, size: int = 0
) -> tuple[float, str]:
    """The command's seconds from start to exit, and its messages. `midway` is called once `size` bytes are written."""
    started, parts = time.perf_counter(), Path(f"{output}.parts")
    command = [sys.executable, "-m", "toolkit", "label", *map(str, arguments), "-o", output]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        while midway and run.poll() is None and sum(part.path.stat().st_size for part in list_parts(parts)) <= size:
            time.sleep(0.01)
        if midway:
            run.send_signal(signal.SIGSTOP)  # or else a short job could end while the node is being killed
            try:
                midway()
            finally:
                run.send_signal(signal.SIGCONT)
        messages = run.communicate()[1]
    assert output.exists(), messages
    return time.perf_counter() - started, messages


def main(bundle: str, corpus: Path, cores: int = 1, kill: bool = False) -> None:
    """Each node has `cores` cores. The bundle `tiny` is a small random model made on the spot."""
    with tempfile.TemporaryDirectory() as folder:
        job = (corpus, "--bundle", bundle_named(bundle, folder), "--device", "cpu")
        alone = label(whole := Path(folder) / "whole.jsonl", *job, "--threads", 2 * cores)[0]
        table = [["one process", f"{alone:.1f}", "", "", ""]]
        with two_nodes(cores) as (address, kill_node):
            for name, midway in {"two nodes": None, **({"two nodes, one killed": kill_node} if kill else {})}.items():
                output, third = Path(folder) / f"{name}.jsonl", whole.stat().st_size // 3
                seconds, messages = label(output, *job, "--ray", address, midway=midway, size=third)
                same, lost = filecmp.cmp(output, whole, shallow=False), messages.count("A worker was lost")
                table.append([name, f"{seconds:.1f}", f"{seconds / alone - 1:+.1%}", str(lost), str(same)])
    print(f"{bundle} on {corpus}. {setting('ray')}\n")
    print_table(["run", "seconds", "overhead", "workers lost", "same bytes"], table)


if __name__ == "__main__":
    typer.run(main)
