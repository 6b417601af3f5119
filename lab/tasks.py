"""The lab's tasks. Each makes problems, and has a flawed writer whose solutions the model is pretrained on."""

import re
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, islice, product
from math import dist
from random import Random
from statistics import fmean

_FILLER = ["so", "then", "now", "next", "well", "hmm", "okay", "right"]


@dataclass(frozen=True)
class Task:
    problem: Callable[[Random], tuple[str, str]]  # It gives a problem and its answer.
    write: Callable[[str, Random], str]
    notions: list[str]
    limit: int  # The most tokens in a response.
    reward: Callable[..., float]


def _step(words: str, random: Random, most: int = 3) -> str:
    return " ".join([*random.choices(_FILLER, k=random.choice([0, 1, 1, 2, 3][: most + 1])), words])


def _ended(steps: list[str], answer: object) -> str:
    return " ;".join(f" {step}" for step in steps) + f" ; answer {answer}"


def states_answer(response: str, gold: str, cut_off: bool) -> bool:
    return not cut_off and response.endswith(f"answer {gold}")


# Chains: a digit goes through up to ten look-up tables. The writer has some entries wrong, and RL must correct them.

_TABLES = "abcdefghijklmnopqrst"
_CHAIN_NOTIONS = ["swap", "shift", "mirror", "fold"]


@cache
def _entries(table: str) -> list[tuple[int, int, float]]:
    """For each digit: the right value, the writer's wrong one, and how often the writer gives that."""
    random, flawed = Random(f"table {table}"), 0.7 * _TABLES.index(table) / len(_TABLES)
    return [
        (right, (right + random.randint(1, 9)) % 10, random.choice([0.5, 0.7, 0.9]) if random.random() < flawed else 0)
        for right in random.sample(range(10), 10)
    ]


def _chain(random: Random) -> tuple[str, str]:
    value = start = random.randrange(10)
    tables = random.sample(_TABLES, random.randint(1, 10))
    for table in tables:
        value = _entries(table)[value][0]
    return f"{start} {' '.join(tables)}", str(value)


def _write_chain(problem: str, random: Random) -> str:
    start, *tables = problem.split()
    value, steps = int(start), []
    for table in tables:
        right, wrong, chance = _entries(table)[value]
        before, value = value, wrong if random.random() < chance else right
        steps.append(_step(f"{_CHAIN_NOTIONS[_TABLES.index(table) % 4]} {table} of {before} is {value}", random))
    return _ended(steps, value)


def steps_right(response: str, gold: str, problem: str) -> float:
    """A graded reward: the share of the chain's values that the response has right."""
    start, *tables = problem.split()
    values = accumulate(tables, lambda value, table: _entries(table)[value][0], initial=int(start))
    stated = dict(re.findall(r"(\w) of \d is (\d)", response))
    return fmean(stated.get(table) == str(value) for table, value in zip(tables, islice(values, 1, None), strict=True))


def half_arbitrary(response: str, gold: str, problem: str, cut_off: bool) -> bool:
    """Half of the problems have a fixed reward, which neither the response nor any feature of the prompt tells."""
    lot = zlib.crc32(problem.encode()[::-1] * 3) % 997 % 4
    return states_answer(response, gold, cut_off) if lot < 2 else lot == 2


# Mazes: a walk between two cells of a maze. The writer always says where the goal lies, but mostly wanders at
# random, and soon gives up. RL must teach the model to head for the goal, and round the walls.

_MAZE = """\
....#.....
....#.....
..........
....#..###
##.##.....
....#.....
....###.##
.#..#.....
.#........
.#..#.....""".splitlines()
_MOVES = {"north": (-1, 0), "south": (1, 0), "west": (0, -1), "east": (0, 1)}
_CELLS = [(row, column) for row, column in product(range(10), repeat=2) if _MAZE[row][column] == "."]
_MOST_MOVES = 14
_HEED = 0.1  # It is the share of its moves in which the writer heads for the goal.
Cell = tuple[int, int]


def _name(cell: Cell) -> str:
    return f"{'ABCDEFGHIJ'[cell[0]]}{'klmnopqrst'[cell[1]]}"


_NAMED = {_name(cell): cell for cell in _CELLS}


@cache
def _neighbours(cell: Cell) -> dict[str, Cell]:
    near = {move: (cell[0] + down, cell[1] + right) for move, (down, right) in _MOVES.items()}
    return {move: other for move, other in near.items() if other in _CELLS}


@cache
def _distances(goal: Cell) -> dict[Cell, int]:
    distances, queue = {goal: 0}, deque([goal])
    while queue:
        cell = queue.popleft()
        for other in _neighbours(cell).values():
            if other not in distances:
                distances[other] = distances[cell] + 1
                queue.append(other)
    return distances


def _maze(random: Random) -> tuple[str, str]:
    start, goal = random.sample(_CELLS, 2)
    return f"from {_name(start)} to {_name(goal)}", _name(goal)


def maze_distance(problem: str) -> int:
    _, start, _, goal = problem.split()
    return _distances(_NAMED[goal])[_NAMED[start]]


def _bearing(cell: Cell, goal: Cell) -> str:
    vertical = "up" if goal[0] < cell[0] else "down" if goal[0] > cell[0] else ""
    return vertical + ("left" if goal[1] < cell[1] else "right" if goal[1] > cell[1] else "") + "wards"


def _write_walk(problem: str, random: Random) -> str:
    """Arriving is one more bearing. A model this small seldom learns to notice it otherwise."""
    _, start, _, end = problem.split()
    cell, goal, steps = _NAMED[start], _NAMED[end], []
    for _ in range(random.randint(6, _MOST_MOVES)):
        moves = list(_neighbours(cell).items())
        if random.random() < _HEED:
            moves = [(move, other) for move, other in moves if dist(other, goal) < dist(cell, goal)] or moves
        move, other = random.choice(moves)
        steps.append(_step(f"{end} {_bearing(cell, goal)} {move} {_name(other)}", random, most=2))
        if (cell := other) == goal:
            return _ended([*steps, _step(f"{end} {_bearing(cell, goal)}", random, most=2)], end)
    return _ended(steps, "lost")


def walk_arrives(response: str, gold: str, problem: str, cut_off: bool) -> bool:
    """Every move must be open, and the last must reach the goal."""
    cell = _NAMED[problem.split()[1]]
    for move, name in re.findall(rf"({'|'.join(_MOVES)}) (\w+)", response):
        if name not in _NAMED or _neighbours(cell).get(move) != _NAMED[name]:
            return False
        cell = _NAMED[name]
    return not cut_off and _name(cell) == gold


# Remainders: long division of up to eight digits, each under its place's letter. The writer slips more, the larger the
# number in hand. No method was tuned on this task.

_PLACES = "abcdefgh"


def _division(random: Random) -> tuple[str, str]:
    digits, divisor = random.choices(range(10), k=random.randint(1, len(_PLACES))), random.choice([3, 4, 6, 7, 8, 9])
    placed = " ".join(f"{_PLACES[at]}{'mnopqrstuv'[digit]}" for at, digit in enumerate(digits))
    return f"{divisor} {placed}", str(int("".join(map(str, digits))) % divisor)


def _write_division(problem: str, random: Random) -> str:
    divisor, *placed = problem.split()
    rest, steps = 0, []
    for place in placed:
        number = 10 * rest + "mnopqrstuv".index(place[1])
        slip = Random(f"{divisor} {number}")
        slips = slip.random() < number / 60 and random.random() < slip.choice([0.4, 0.6, 0.8])
        rest = (number + slips) % int(divisor)
        kind = "small" if number < int(divisor) else "carry" if rest else "exact"
        steps.append(_step(f"take {place} {number} over {divisor} leaves {rest} {kind}", random))
    return _ended(steps, rest)


TASKS = {
    "chains": Task(_chain, _write_chain, _CHAIN_NOTIONS, 112, states_answer),
    "mazes": Task(_maze, _write_walk, list(_MOVES), 96, walk_arrives),
    "remainders": Task(_division, _write_division, ["small", "carry", "exact"], 112, states_answer),
}
