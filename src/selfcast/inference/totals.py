"""What a stream of forecasts or solutions adds up to."""

from array import array
from collections import Counter
from dataclasses import asdict

from selfcast.evaluation.estimates import mean_score
from selfcast.runs.records import Record


class Totals:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter(rows=0, unusable=0, unfamiliar=0)
        self._correct = array("b")

    def add(self, record: Record) -> None:
        self._counts.update(rows=1, unusable=int(bool(record["error"])))
        if record["error"]:
            return
        forecast = record.get("forecast", record)
        self._counts.update(unfamiliar=int(forecast["familiar"] is False), tokens_written=forecast["tokens_written"])
        if "forecast" in record:
            self._counts.update({name: int(bool(record[name])) for name in ("escalated", "cut_off", "ungraded")})
            self._counts.update(tokens_written=record["tokens_written"])
            if record["correct"] is not None:
                self._correct.append(record["correct"])

    def summary(self) -> Record:
        """With the accuracy and its 95% interval, if rows had answers."""
        graded = {"graded": len(self._correct), "accuracy": asdict(mean_score(self._correct))} if self._correct else {}
        return {**self._counts, **graded}
