"""How to install one of the distribution's extras."""

from importlib import metadata


def install_command(extra: str) -> str:
    """A command that works from any folder, however this package was installed.

    It names the extra's own requirements: we are not on PyPI, so our name could fetch a stranger's package there.
    """
    try:
        requirements = metadata.requires("cloze-toolkit") or []
    except metadata.PackageNotFoundError:  # run from a checkout that was never installed
        return f'pip install ".[{extra}]"'
    parts = (line.replace('"', "'").partition(";") for line in requirements)
    return "pip install " + " ".join(
        f'"{name.strip()}"' for name, _, marker in parts if f"extra == '{extra}'" in marker
    )
