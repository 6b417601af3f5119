"""Compiling a kernel when it is first called, and running its tasks on PyTorch's own threads."""

import ctypes
import struct
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from selfcast.kernels.values import Pointer, Value, code

CAN_COMPILE = bool(find_spec("llvmlite"))  # A GPU's image may lack it, and its checks still compare with the CPU.

type Argument = Tensor | int | float | None
_ELEMENTS = {torch.float32: "float", torch.float16: "half", torch.int32: "i32", torch.int64: "i64"}
_NEXT_TASK, _FAILED, _HEADER = 0, 1, 3  # A launch's words start with these two and the number of tasks.
_ENTRY = """
define void @run(ptr %words) nounwind {{
start:
{variables}
{arguments}
  br label %take
take:
  %task = atomicrmw add ptr %words, i64 1 monotonic
  %is_left = icmp slt i64 %task, {tasks}
  br i1 %is_left, label %work, label %done
work:
{body}
  br label %take
out_of_memory:
  %failed = getelementptr i64, ptr %words, i64 1
  store i64 1, ptr %failed
  br label %done
done:
  ret void
}}
"""
_tracing = threading.Lock()
_recorded: ContextVar[list[Callable[[], None]] | None] = ContextVar("recorded", default=None)


class Kernel:
    """Decorates `function(task, *arguments, **constants)`, which is then called as `(tasks, *arguments, **constants)`.

    In the function a tensor is a pointer, and a number is a value. It is compiled anew for other constants or types.
    Tasks run in any order, so a result must not depend on which thread takes which.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._compiled: dict[tuple[Any, ...], tuple[Any, struct.Struct, Any]] = {}

    def __call__(self, tasks: int, *arguments: Argument, **constants: Hashable) -> None:
        kinds: list[Any] = []
        numbers: list[float] = []
        for argument in arguments:
            if isinstance(argument, Tensor):
                if not (argument.is_contiguous() and argument.is_cpu):
                    raise ValueError("a kernel takes only contiguous tensors on the CPU")
                kinds.append(argument.dtype)
                numbers.append(argument.data_ptr())
            else:
                kinds.append(type(argument))
                numbers.append(argument or 0)
        if (key := (*kinds, *constants.items())) not in self._compiled:
            with _tracing:
                self._compiled.setdefault(key, self._compile(kinds, constants))
        entry, layout, _ = self._compiled[key]
        words = (ctypes.c_int64 * (_HEADER + len(numbers)))()
        layout.pack_into(words, 0, 0, 0, tasks, *numbers)
        launch = partial(_launch, entry, words, tasks, arguments)
        if (launches := _recorded.get()) is None:
            launch()
        else:
            launches.append(launch)

    def _compile(self, kinds: Sequence[Any], constants: dict[str, Any]) -> tuple[Any, struct.Struct, Any]:
        vars(code).update(vars(type(code)()))
        tasks, *arguments = (_argument(index, kind) for index, kind in enumerate([int, *kinds], _HEADER - 1))
        loads, code.body = code.body, []
        self._function(Value("%task", "i64"), *arguments, **constants)
        parts = {"variables": code.variables, "arguments": loads, "body": code.body + code.cleanup}
        text = _ENTRY.format(tasks=tasks.name, **{name: "\n".join(lines) for name, lines in parts.items()})
        engine = _machine_code("\n".join([*sorted(code.declarations), text]))
        entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("run"))
        return entry, struct.Struct("q" * _HEADER + "".join("d" if kind is float else "q" for kind in kinds)), engine


@contextmanager
def recording() -> Iterator[list[Callable[[], None]]]:
    """Kernels that are called in the block do not run. The list runs them as often as wanted, on the same memory."""
    token = _recorded.set(launches := list[Callable[[], None]]())
    try:
        yield launches
    finally:
        _recorded.reset(token)


def _argument(index: int, kind: Any) -> Any:
    words = Pointer("%words", "double" if kind is float else "i64")
    if kind in _ELEMENTS:
        return Pointer(code.emit(f"inttoptr {words[index]} to ptr"), _ELEMENTS[kind])
    return None if kind is type(None) else words[index].to({int: "i64", float: "float"}[kind])


def _machine_code(text: str) -> Any:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    host = {"cpu": llvm.get_host_cpu_name(), "features": llvm.get_host_cpu_features().flatten()}
    machine = llvm.Target.from_default_triple().create_target_machine(**host, jit=True)
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.loop_unrolling = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


def _launch(entry: Any, words: Any, tasks: int, _kept_alive: object) -> None:
    words[_NEXT_TASK] = 0
    if tasks > 1 and (threads := torch.get_num_threads()) > 1:
        _in_parallel()(entry, words, threads, 0)
    else:
        entry(words)
    if words[_FAILED]:
        raise MemoryError


@cache
def _in_parallel() -> Any:
    """The OpenMP that PyTorch is linked with. A second pool's threads would compete with its spinning ones."""
    return ctypes.CDLL(torch._C.__file__).GOMP_parallel
