"""The exporter's process: `python -m toolkit_export CHECKPOINT TARGET [--encoder]`. Its last line gives any failure."""

import os
import sys
import threading
from pathlib import Path

from toolkit.errors import ToolkitError


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        from toolkit_export.build import build_export

        build_export(Path(sys.argv[1]), Path(sys.argv[2]), "--encoder" in sys.argv[3:])
    except Exception as error:
        cause = str(error) if isinstance(error, ToolkitError) else f"{type(error).__name__}: {error}"
        sys.exit(" ".join(cause.split())[:1000])
