"""The numbers and pointers in a kernel. An operation on them adds an instruction to the kernel's LLVM code."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8  # A register holds so many floats.
_REALS = {"half": "f16", "float": "f32", "double": "f64"}
_BITS = {"i1": 1, "i16": 16, "i32": 32, "i64": 64, "half": 16, "float": 32, "double": 64}


@dataclass
class Code:
    """The kernel that is being traced."""

    declarations: set[str] = field(default_factory=set)
    variables: list[str] = field(default_factory=list)
    body: list[str] = field(default_factory=list)
    cleanup: list[str] = field(default_factory=list)  # It runs at the end of each task.
    names: int = 0

    def name(self) -> str:
        self.names += 1
        return f"%n{self.names}"

    def emit(self, instruction: str) -> str:
        """Returns the name of its result."""
        self.body.append(f"{(name := self.name())} = {instruction}")
        return name


code = Code()
type Number = Value | float


def _operator(real: str, whole: str, swapped: bool = False) -> Callable[["Value", Number], "Value"]:
    def apply(this: "Value", other: Number) -> "Value":
        left, right = alike(other, this) if swapped else alike(this, other)
        operation = real if left.kind in _REALS else whole
        kind = "i1" if "cmp" in operation else left.kind
        return Value(code.emit(f"{operation} {left}, {right.name}"), kind, left.lanes)

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A number, or a vector of them. Whole numbers are divided towards zero."""

    name: str
    kind: str
    lanes: int = 1

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", swapped=True)
    __floordiv__, __mod__ = _operator("", "sdiv"), _operator("", "srem")
    __and__, __lshift__ = _operator("", "and"), _operator("", "shl")
    __lt__, __le__ = _operator("fcmp olt", "icmp slt"), _operator("fcmp ole", "icmp sle")
    __gt__, __ge__ = _operator("fcmp ogt", "icmp sgt"), _operator("fcmp oge", "icmp sge")

    @property
    def type(self) -> str:
        return self.kind if self.lanes == 1 else f"<{self.lanes} x {self.kind}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's values are not known while it is traced: use `when` or `where`")

    def to(self, kind: str) -> "Value":
        """The same number in another type. A real one cannot become whole."""
        if kind == self.kind:
            return self
        widens = _BITS[kind] > _BITS[self.kind]
        if self.kind in _REALS:
            return self._cast("fpext" if widens else "fptrunc", kind, self.lanes)
        return self._cast("sitofp" if kind in _REALS else "sext" if widens else "trunc", kind, self.lanes)

    def bits_as(self, kind: str) -> "Value":
        return self._cast("bitcast", kind, self.lanes * _BITS[self.kind] // _BITS[kind])

    def lane(self, index: int) -> "Value":
        return self if self.lanes == 1 else Value(code.emit(f"extractelement {self}, i32 {index}"), self.kind)

    def picked(self, lanes: Sequence[int]) -> "Value":
        """A vector of these lanes. Those past its end are 0."""
        vector, width = self.name, f"<{self.lanes} x {self.kind}>"
        if self.lanes == 1:
            vector = code.emit(f"insertelement {width} poison, {self}, i32 0")
        mask = ", ".join(f"i32 {min(lane, self.lanes)}" for lane in lanes)
        picked = code.emit(f"shufflevector {width} {vector}, {width} zeroinitializer, <{len(lanes)} x i32> <{mask}>")
        return Value(picked, self.kind, len(lanes))

    def spread(self, lanes: int) -> "Value":
        return self if lanes == self.lanes else self.picked([0] * lanes)

    def reduced(self, combine: Callable[["Value", "Value"], "Value"] = __add__) -> "Value":
        """All lanes combined into one number. Their count is a power of two."""
        half = self.lanes // 2
        if half == 1:
            return combine(self.lane(0), self.lane(1))
        return combine(self.picked(range(half)), self.picked(range(half, self.lanes))).reduced(combine)

    def _cast(self, operation: str, kind: str, lanes: int) -> "Value":
        return Value(code.emit(f"{operation} {self} to {Value('', kind, lanes).type}"), kind, lanes)


def as_value(number: Number, kind: str | None = None) -> Value:
    if isinstance(number, Value):
        return number
    kind = kind or ("i64" if isinstance(number, int) else "float")
    if kind not in _REALS:
        return Value(str(number), kind)
    [rounded] = struct.unpack("f", struct.pack("f", number))
    return Value(f"0x{struct.pack('>d', rounded).hex()}", kind)


def alike(*numbers: Number) -> list[Value]:
    """Constants take the type of the values, and single numbers are spread over the lanes of vectors."""
    kind = next((number.kind for number in numbers if isinstance(number, Value)), None)
    values = [as_value(number, kind) for number in numbers]
    return [value.spread(max(value.lanes for value in values)) for value in values]


def intrinsic(name: str, *numbers: Number) -> Value:
    """One of LLVM's functions of real numbers."""
    first, *_ = values = alike(*numbers)
    function = f"{first.type} @llvm.{name}.{f'v{first.lanes}' * (first.lanes > 1)}{_REALS[first.kind]}"
    code.declarations.add(f"declare {function}({', '.join([first.type] * len(values))})")
    return Value(code.emit(f"call {function}({', '.join(map(str, values))})"), first.kind, first.lanes)


def where(condition: Value, then: Number, otherwise: Number) -> Value:
    first, second = alike(then, otherwise)
    first, second = (value.spread(max(value.lanes, condition.lanes)) for value in (first, second))
    return Value(code.emit(f"select {condition}, {first}, {second}"), first.kind, first.lanes)


def maximum(first: Any, second: Any) -> Value:
    """If one is NaN, it is `second`. So is `minimum`."""
    return where(first > second, first, second)


def minimum(first: Any, second: Any) -> Value:
    return where(first < second, first, second)


@dataclass(frozen=True)
class Pointer:
    """Nothing checks its bounds. Half precision is read as fp32, and a value is converted as it is written."""

    name: str
    kind: str

    def __add__(self, offset: Number) -> "Pointer":
        return Pointer(code.emit(f"getelementptr {self.kind}, ptr {self.name}, {as_value(offset)}"), self.kind)

    def __getitem__(self, offset: Number) -> Value:
        return self.vector(offset, 1)

    def __setitem__(self, offset: Number, number: Number) -> None:
        value = as_value(number, self.kind).to(self.kind)
        code.body.append(f"store {value}, ptr {(self + offset).name}, align 2")

    def vector(self, offset: Number, lanes: int = LANES) -> Value:
        loaded = code.emit(f"load {Value('', self.kind, lanes).type}, ptr {(self + offset).name}, align 2")
        return Value(loaded, self.kind, lanes).to("float" if self.kind == "half" else self.kind)

    def prefetch(self, offset: Number) -> None:
        """Ask for memory that will be read soon. It need not exist."""
        code.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        code.body.append(f"call void @llvm.prefetch.p0(ptr {(self + offset).name}, i32 0, i32 3, i32 1)")
