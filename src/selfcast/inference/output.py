"""Files that inference writes."""

from pathlib import Path
from tempfile import TemporaryFile

from selfcast.errors import explained


def require_writable(path: Path) -> None:
    """Fail now, not after the work."""
    with explained(f"cannot write {path}", OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=path.parent).close()
