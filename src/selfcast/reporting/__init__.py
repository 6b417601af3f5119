"""Turning run folders into a page. Nothing here imports torch."""
