"""Trains, and prints the resident megabytes after each step."""

import json
import sys

import psutil

import selfcast

megabytes = []
selfcast.train(sys.argv[1], on_step=lambda _: megabytes.append(round(psutil.Process().memory_info().rss / 1e6, 1)))
print(json.dumps(megabytes))
