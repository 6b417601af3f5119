"""Loops, branches and memory in a kernel. A loop's body is traced once, and `range` unrolls one."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

from selfcast.kernels.values import LANES, Number, Pointer, Value, as_value, code

_LINE = 16  # A cache line has so many floats.


class Variable:
    """A value that changes in a loop or a branch."""

    def __init__(self, initial: Number, lanes: int = 1) -> None:
        self._like, self._address = as_value(initial), code.name()
        self._like = self._like.spread(max(lanes, self._like.lanes))
        code.variables.append(f"{self._address} = alloca {self._like.type}")
        self.value = self._like

    @property
    def value(self) -> Value:
        return Value(code.emit(f"load {self._like.type}, ptr {self._address}"), self._like.kind, self._like.lanes)

    @value.setter
    def value(self, value: Value) -> None:
        code.body.append(f"store {value}, ptr {self._address}")

    @property
    def memory(self) -> Pointer:
        return Pointer(self._address, self._like.kind)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    inside, after = code.name(), code.name()
    code.body += [f"br {condition}, label {inside}, label {after}", f"{inside[1:]}:"]
    yield
    code.body += [f"br label {after}", f"{after[1:]}:"]


def loop(start: Number, stop: Number, step: Number = 1) -> Iterator[Value]:
    counter, test = Variable(start), code.name()
    code.body += [f"br label {test}", f"{test[1:]}:"]
    with when((index := counter.value) < stop):
        yield index
        counter.value = index + step
        code.body += [f"br label {test}", f"{code.name()[1:]}:"]


def pieces(size: Value | int, piece: int = LANES) -> Iterator[tuple[Value | int, int]]:
    """The start and size of each piece. The last may be smaller only if `size` is known when tracing."""
    rest = size % piece if isinstance(size, int) else 0
    if not isinstance(size, int) or size >= piece:
        yield from ((start, piece) for start in loop(0, size - rest, piece))
    if rest:
        yield size - rest, rest


def scratch(*sizes: Value | int) -> list[Pointer]:
    """Arrays of so many floats, which last as long as the task. It must not be called in a loop or a branch."""
    *starts, total = accumulate(((as_value(size) + _LINE - 1) // _LINE * _LINE for size in sizes), initial=as_value(0))
    code.declarations |= {"declare noalias ptr @aligned_alloc(i64, i64)", "declare void @free(ptr)"}
    block, allocated = code.emit(f"call ptr @aligned_alloc(i64 64, {total * 4})"), code.name()
    failed = code.emit(f"icmp eq ptr {block}, null")
    code.body += [f"br i1 {failed}, label %out_of_memory, label {allocated}", f"{allocated[1:]}:"]
    code.cleanup.append(f"call void @free(ptr {block})")
    return [Pointer(block, "float") + start for start in starts]
