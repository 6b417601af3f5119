"""Coding problems: their layouts, and grading by running the program in a sandbox."""
