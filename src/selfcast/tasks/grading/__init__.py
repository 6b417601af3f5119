"""Deciding whether a response's final answer is right."""
