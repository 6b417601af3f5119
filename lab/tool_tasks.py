"""Two tasks with tools. As in tasks.py, each has a flawed writer whose conversations the model is pretrained on."""

from functools import cache
from itertools import product
from random import Random

from lab.tasks import Task, states_answer

# A call's JSON is a few long tokens, and a turn has no marks but its end. That keeps a run to seconds.
_FIND, _PERSON, _FOUND = '<tool_call>{"name": "find", "arguments": {"field": "', '", "person": "', '"}}</tool_call>'
_GUESS, _GUESSED = '<tool_call>{"name": "guess", "arguments": {"number": ', "}}</tool_call>"
CALL_TOKENS = [_FIND, _PERSON, _FOUND, _GUESS, _GUESSED]
CHAT_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}: {% endfor %}"
    "{% for message in messages %}{% if message.role == 'assistant' %}{{ '\\n' + message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>"
    "{% else %}{{ message.content }}{% endif %}{% endfor %}{{ '\\n' if add_generation_prompt }}"
)
_PEOPLE = ["".join(letters) for letters in product("BDKLMNRT", "aeio", "ns")]


def _exchange(call: str, result: str) -> str:
    return f"{call}</s>{result}\n"


# Directory: follow up to three relations from a person. Only the tool knows who is whose, since the writer's results
# are made up. The writer often guesses instead of calling, and looks some words up under the wrong field.

_FIELDS = {
    "boss": ["chief", "head", "manager"],
    "friend": ["pal", "chum", "buddy"],
    "teacher": ["tutor", "coach", "mentor"],
    "doctor": ["medic", "healer", "surgeon"],
    "rival": ["foe", "enemy", "opponent"],
    "lawyer": ["counsel", "advocate", "attorney"],
    "tenant": ["lodger", "renter", "boarder"],
    "client": ["buyer", "patron", "customer"],
}
_MEANINGS = {word: field for field, words in _FIELDS.items() for word in words}


@cache
def _entries(field: str) -> dict[str, str]:
    return dict(zip(_PEOPLE, Random(field).sample(_PEOPLE, len(_PEOPLE)), strict=True))


def find(field: str, person: str) -> str:
    """Looks a person up in the directory.

    Args:
        field: The relation, such as boss.
        person: Whose it is.
    """
    if field not in _FIELDS or person not in _PEOPLE:
        raise LookupError("no entry")
    return _entries(field)[person]


@cache
def _confusion(word: str) -> tuple[str, float]:
    """The writer's wrong field for a word, and how often it takes that."""
    random = Random(f"word {word}")
    return random.choice([field for field in _FIELDS if field != _MEANINGS[word]]), random.choice([0, 0, 0.4, 0.6, 0.8])


def _query(random: Random) -> tuple[str, str]:
    person = start = random.choice(_PEOPLE)
    words = random.sample(list(_MEANINGS), random.randint(1, 3))
    for word in words:
        person = find(_MEANINGS[word], person)
    return " ".join([start, *words]), person


def _write_search(problem: str, random: Random) -> str:
    person, *words = problem.split()
    text = ""
    for word in words:
        wrong, chance = _confusion(word)
        field = wrong if random.random() < chance else _MEANINGS[word]
        call, person = f"{_FIND}{field}{_PERSON}{person}{_FOUND}", random.choice(_PEOPLE)
        text += f" {word}" + (f" is {person}" if random.random() < 0.4 else _exchange(call, person))
    return f"{text} answer {person}"


# Guessing: find a hidden number among up to 15 in four guesses, which only halving the range always does. The writer
# mostly counts up from the lowest number or guesses wildly, and may give up.

_NUMBERS, _GUESSES = range(40), 4


class Guessing:
    def reset(self, problem: str, answer: str, **_: object) -> None:
        *_words, low, _to, high = problem.split()
        self.low, self.high, self.secret, self.left, self.won = int(low), int(high), int(answer), _GUESSES, False

    def guess(self, number: int) -> str:
        """Guesses the number, and tells the range that is left.

        Args:
            number: The guess.
        """
        self.left -= 1
        self.won |= number == self.secret and self.left >= 0
        if self.won or self.left <= 0:
            return "won" if self.won else "lost"
        if number < self.secret:
            self.low = max(self.low, number + 1)
        else:
            self.high = min(self.high, number - 1)
        return f" {self.low} to {self.high}"

    def get_reward(self) -> float:
        return float(self.won)


def _game(random: Random) -> tuple[str, str]:
    size = random.randint(6, 2**_GUESSES - 1)
    low = random.randint(0, len(_NUMBERS) - size)
    return f"{random.choice(_PEOPLE)} hides {low} to {low + size - 1}", str(low + random.randrange(size))


def _write_game(problem: str, random: Random) -> str:
    *_, low, _, high = problem.split()
    game, text = Guessing(), ""
    game.reset(problem, str(random.randint(int(low), int(high))))
    while game.left and not game.won and random.random() > 0.1:
        [number] = random.choices([(game.low + game.high) // 2, game.low, random.choice(_NUMBERS)], [0.25, 0.35, 0.4])
        text += _exchange(f"{_GUESS}{number}{_GUESSED}", game.guess(number))
    return text + " done"


TOOL_TASKS = {
    "directory": Task(_query, _write_search, list(_FIELDS), 48, states_answer),
    "guessing": Task(_game, _write_game, ["low", "high"], 48, Guessing.get_reward),
}
