"""A shop's prices are made up, so no model can know them. It has to look them up, and may use the calculator."""

import random

import selfcast

GOODS = ["apple", "brush", "candle", "drum", "easel", "flute", "glove", "hammer", "inkpot", "jug", "kite", "lamp"]
rng = random.Random(0)
PRICES = {f"{good}-{number}": rng.randrange(11, 999) for good in GOODS for number in range(100)}


def price(article: str) -> int:
    """Look up what an article costs, in cents.

    Args:
        article: Its code, such as lamp-7.
    """
    return PRICES[article]  # For an unknown code, the model is told of the KeyError.


def order(article):
    count = rng.randrange(2, 60)
    return {"problem": f"How many cents do {count} of the article {article} cost?", "answer": count * PRICES[article]}


config = {"model": "Qwen/Qwen2.5-0.5B-Instruct", "data": list(map(order, PRICES)), "out": "runs/prices"}
config |= {"steps": 60, "tools": {"max_turns": 4}}
result = selfcast.train(config, tools=[price, "calculator"])
print(result.model, result.metrics[-1]["eval_accuracy"])
