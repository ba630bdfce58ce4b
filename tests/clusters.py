"""A Ray cluster of two nodes on loopback, and a run on it that something interrupts."""

import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

from toolkit.corpus.output import list_parts
from toolkit.pipeline.ray_setup import PRIVATE_NODE, private_nodes


@contextmanager
def two_nodes() -> Iterator[tuple[str, Callable[[], None]]]:
    """The cluster's address, and a function that kills its second node."""
    with patch.dict(os.environ, RAY_AUTH_TOKEN=secrets.token_hex()), private_nodes():
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            _, second = (cluster.add_node(num_cpus=1, **PRIVATE_NODE) for _ in range(2))
            yield cluster.address, partial(cluster.remove_node, second, allow_graceful=False)
        finally:
            cluster.shutdown()


def label(output: Path, *arguments: object, midway: Callable[[], None]) -> str:
    """Run the command, and return its messages. `midway` is called once the first rows are written."""
    parts = Path(f"{output}.parts")
    command = [sys.executable, "-m", "toolkit", "label", *map(str, arguments), "-o", output]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        while run.poll() is None and not any(part.path.stat().st_size for part in list_parts(parts)):
            time.sleep(0.01)
        run.send_signal(signal.SIGSTOP)  # or else a short job could end while the node is being killed
        try:
            midway()
        finally:
            run.send_signal(signal.SIGCONT)
        messages = run.communicate()[1]
    assert output.exists(), messages
    return messages
