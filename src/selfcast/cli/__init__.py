"""Arguments, progress and messages."""
