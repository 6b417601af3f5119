"""A part of each request's seed, so that one problem's samples for different ends share no random numbers."""

SOLUTIONS, EVALUATION, FORECASTS, CONTINUATIONS, FITTING = range(5)
