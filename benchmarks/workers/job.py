import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def serve(work: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    path = Path(sys.argv[1])
    path.write_text(json.dumps(work(json.loads(path.read_text()))))
