"""Extends a run with more and more room on its disk, until it ends. Prints the errors on the way."""

import json
import shutil
import sys
from pathlib import Path

import selfcast
from selfcast.config.loading import load_config

config, disk = sys.argv[1], Path(sys.argv[2])


def train(name, steps):
    return selfcast.train(load_config(config, {"out": str(disk / name), "steps": steps}))


expected, messages = (train("unbroken", 4).model / "model.safetensors").read_bytes(), []
train("run", 2)
for room in (0, 8_000, 16_000, 60_000, 500_000, 4_000_000):
    (disk / "filler").unlink(missing_ok=True)
    (disk / "filler").write_bytes(bytes(max(0, shutil.disk_usage(disk).free - room)))
    try:
        result = train("run", 4)
        break
    except selfcast.SelfcastError as error:
        messages.append(str(error))
        assert [path.name for path in (disk / "run/checkpoints").iterdir()] == ["step-000002"]
assert [line["step"] for line in result.metrics] == [0, 1, 2, 3, 4]
assert (result.model / "model.safetensors").read_bytes() == expected
print(json.dumps(messages))
