"""Rewards under which forecasting cannot help, to measure what it costs."""

from zlib import crc32


def unpredictable(response: str, gold: str, problem: str) -> bool:
    """Half of the problems, by a hash, are solved half of the time; the others never."""
    return crc32(problem.encode()) % 1000 < 500 and crc32(response.encode()) % 1000 < 500


def all_easy(response: str, gold: str) -> bool:
    return True


def all_impossible(response: str, gold: str) -> bool:
    return False
