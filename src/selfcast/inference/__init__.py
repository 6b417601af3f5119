"""Putting a trained model to work: forecasting, solving and curating."""
