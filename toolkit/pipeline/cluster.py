"""Workers as Ray actors. Ray places them, gives each its GPU, and restarts one that is lost.

There is a worker for each GPU. Without GPUs there is one for up to 8 cores of a node, or for fewer if the model is
small, and `--threads` sets that number. `--device auto` uses the GPUs if the cluster has any. In Python, a connection
to Ray that the program has made already is used as it is.

The workers are counted when the run starts, so nodes that join later are used once it is interrupted and resumed. A
lost worker's shards go to the others, and the run stops if one shard is lost five times. The first pass is shared by 32
MB of plain JSON Lines, by row groups of Parquet, and otherwise by files, and one worker writes each output file. Only a
pipe's rows, a trial's and standard output pass through the driver. On one kind of processor, the rows equal a single
machine's.

`--ray local` listens on loopback alone, with no dashboard and no usage statistics. The head that `ray start` makes asks
the clouds' metadata addresses which cloud it is in, even with those switched off.
"""

import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from toolkit.backends.devices import Cuda, Device
from toolkit.errors import ToolkitError
from toolkit.pipeline.group import PredictorGroup
from toolkit.pipeline.ray_setup import connection
from toolkit.pipeline.workers import (
    CALLS_PER_WORKER,
    Call,
    Reply,
    Worker,
    WorkerLostError,
    WorkerPool,
)

log = logging.getLogger(__name__)

_MOST_THREADS = 8  # A larger worker would be hard to place again after the loss of a node.


def cluster_devices(group: PredictorGroup) -> list[Device]:
    """Return a device for each worker: one for each GPU of the cluster, or else some cores of a node.

    Raises:
        ToolkitError: The cluster has none of the processors that were asked for.
    """
    import ray

    config = group.config
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = sum(int(node.get("GPU", 0)) for node in nodes) if group.device.fast != "fp32" else 0
    devices: list[Device] = []
    if config.device == "cuda" or (config.device == "auto" and gpus):
        devices = [Cuda((0,))] * gpus  # An actor sees only its own GPU.
    else:
        most_threads = min(group.threads_per_interpreter, _MOST_THREADS)
        for cores in filter(None, (int(node.get("CPU", 0)) for node in nodes)):
            threads = config.threads or cores // math.ceil(cores / most_threads)
            devices += [group.device.with_threads(threads)] * (cores // threads)
    if not devices:
        lacking = "GPU" if config.device == "cuda" else f"node with {config.threads or 1} CPUs"
        raise ToolkitError(f"The Ray cluster has no {lacking}. Check `ray status`, --device and --threads.")
    return sorted(devices, key=lambda device: -device.threads)


class _Actor:
    """The driver's side of a worker on the cluster."""

    def __init__(self, group: PredictorGroup, device: Device) -> None:
        import ray

        self._ray: Any = ray
        self._closed = False
        actor_class = self._ray.remote(Worker).options(
            num_cpus=1 if device.kind == "cuda" else device.threads,
            num_gpus=int(device.kind == "cuda"),
            max_concurrency=CALLS_PER_WORKER,
            max_restarts=-1,
        )
        cores = None if device.kind == "cuda" else device.threads  # A GPU's worker tokenises on all its node's cores.
        self._actor = actor_class.remote(group.configs, device, group.digest, Path.cwd(), cores)

    def connect(self, slot: int) -> Call:
        # Only this call waits through a restart. Others fail at once, so that their shards go to another worker.
        ready = self._actor.__ray_ready__.options(max_task_retries=-1).remote()
        for seconds in itertools.count(1):
            if self._closed or self._ray.wait([ready], timeout=1)[0]:
                break
            if seconds % 60 == 0:
                log.warning("Waiting for Ray to start a worker. See `ray status`.")
        return self._call

    def _call(self, function: Callable[..., Any], arguments: Sequence[object]) -> Reply:
        try:
            reply = self._ray.get(self._actor.call.remote(function, arguments))
        except self._ray.exceptions.RayError as error:
            raise WorkerLostError(" ".join(str(error).split())[-400:]) from None
        if isinstance(reply.error, FileNotFoundError) or "is missing" in str(reply.error):
            raise ToolkitError(
                f"A Ray worker failed: {reply.error} Every node needs the model, the input and the output at the same "
                "paths, on a shared filesystem or in object storage."
            )
        return reply

    def close(self) -> None:
        self._closed = True
        self._ray.kill(self._actor)


@contextmanager
def ray_executor(group: PredictorGroup, address: str) -> Iterator[WorkerPool]:
    """Yield an executor on the Ray cluster at an address, or for `local` on a new one."""
    with connection(address):
        devices = cluster_devices(group)
        units = f"{len(devices)} GPUs" if devices[0].kind == "cuda" else f"{sum(d.threads for d in devices)} cores"
        description = f"Ray ({len(devices)} worker{'s' if len(devices) > 1 else ''} on {units})"
        actors = [_Actor(group, device) for device in devices]
        with closing(WorkerPool(group, actors, devices[-1], description)) as pool:
            yield pool
