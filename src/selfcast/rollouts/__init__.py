"""Sampling a model's solutions and forecasts, as training, evaluation and inference all do."""
