"""The comparison of methods in docs/results.md."""
