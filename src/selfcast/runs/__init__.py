"""The run folder: records and checkpoints."""
