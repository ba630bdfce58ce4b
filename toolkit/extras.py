"""How to install one of the distribution's extras."""

from collections.abc import Sequence
from importlib import metadata, util

from toolkit.errors import ToolkitError


def install_command(extra: str) -> str:
    """A command that works from any folder, however this package was installed.

    It names the extra's own requirements: we are not on PyPI, so our name could fetch a stranger's package there.
    """
    try:
        requirements = metadata.requires("cloze-toolkit") or []
    except metadata.PackageNotFoundError:  # run from a checkout that was never installed
        requirements = []
    parts = (line.replace('"', "'").partition(";") for line in requirements)
    names = [name.strip() for name, _, marker in parts if f"extra == '{extra}'" in marker]
    return "pip install " + " ".join(f'"{name}"' for name in names or [f".[{extra}]"])


def require_modules(job: str, extra: str, modules: Sequence[str], otherwise: str = "") -> None:
    """Check that an extra's modules are installed, without importing them.

    Args:
        job: What needs them, as the subject of a sentence.
        extra: The extra that brings them.
        modules: Their import names.
        otherwise: Another remedy, to end the message with.

    Raises:
        ToolkitError: Some are missing. The message has the command that installs them.
    """
    if missing := [name for name in modules if not util.find_spec(name)]:
        raise ToolkitError(
            f"{job} needs {', '.join(missing)}, of the `{extra}` extra. Run `{install_command(extra)}`{otherwise}."
        )
