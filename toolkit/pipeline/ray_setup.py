"""Join a Ray cluster, or start one that nothing outside this machine can reach and that reaches nothing."""

import importlib.util
import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from toolkit.errors import ToolkitError
from toolkit.extras import install_command

_LOCAL_SERIES = "2.61"  # `private_nodes` relies on this series' internals.
# With clusters switched off, which is Ray's default on a Mac, every process listens on loopback alone.
_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Where Ray finds a TPU, it asks Google's metadata server about it.
PRIVATE_NODE: dict[str, Any] = {"include_dashboard": False, "resources": {"TPU": 0}}


def require_ray() -> None:
    if not importlib.util.find_spec("ray"):
        raise ToolkitError(f"--ray needs the `ray` extra. Run `{install_command('ray')}` on every node.")


@contextmanager
def private_nodes() -> Iterator[None]:
    """Start nodes in here, with PRIVATE_NODE."""
    with patch.dict(os.environ, _PRIVATE):
        from ray._private import node, ray_constants

        # Even with the dashboard and usage statistics off, the dashboard's process starts and probes three clouds'
        # metadata servers. Ray has no switch for that, and nothing that we use needs the process.
        def no_api_server(self: Any, **_: object) -> None:
            self._webui_url = None

        with (
            patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            patch.object(node.Node, "start_api_server", no_api_server),
        ):
            yield


def _check_local_version(version: str) -> None:
    if not version.startswith(f"{_LOCAL_SERIES}."):
        raise ToolkitError(
            f"`--ray local` can keep its cluster private only with Ray {_LOCAL_SERIES}, and {version} is installed. "
            f'Run `pip install "ray=={_LOCAL_SERIES}.*"`, or start a cluster with `ray start` and give its address.'
        )


def _knock(address: str) -> None:
    """Ray itself goes on trying a wrong address for minutes."""
    if address != "auto":
        place = urlsplit(address if "://" in address else f"//{address}")
        if place.port is None:
            raise ValueError("an address is HOST:PORT, `auto` or `local`")
        socket.create_connection((place.hostname, place.port), timeout=10).close()


@contextmanager
def connection(address: str) -> Iterator[None]:
    """A program that has connected to Ray already keeps its own connection."""
    import ray

    if ray.is_initialized():
        yield
        return
    on_termination = signal.getsignal(signal.SIGTERM)
    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        try:
            if address == "local":
                _check_local_version(ray.__version__)
                with private_nodes():
                    ray.init("local", **PRIVATE_NODE, **quiet)
            else:
                _knock(address)
                ray.init(address, **quiet)
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            cause = str(error).strip().partition("\n")[0].removesuffix(".")
            raise ToolkitError(f"Cannot use Ray at {address}: {cause}. Check the address and `ray status`.") from None
        with suppress(ValueError, TypeError):  # outside the main thread
            signal.signal(signal.SIGTERM, on_termination)  # Ray's own handler would end the run without a word.
        yield
    finally:
        ray.shutdown()
