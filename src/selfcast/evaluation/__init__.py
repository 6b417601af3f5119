"""Measuring a model on benchmarks."""
