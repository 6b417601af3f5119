"""The method as pure functions and small dataclasses: no torch, no files."""
