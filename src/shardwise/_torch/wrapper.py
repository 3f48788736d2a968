"""Our subclass of the generator of Inductor's wrapper code: the Python that allocates buffers and calls kernels.

Importing this file imports Inductor, which is slow.
"""

import ast
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, SimpleNamespace
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.codegen import wrapper as lines
from torch._inductor.select_algorithm import extern_kernels
from torch._inductor.virtualized import V

from shardwise._torch.tracing import OpOverload

_MOST_SCRATCH_BYTES = 2**14
_REGISTERED_BY_INDUCTOR = ("prims", "inductor")


def _override(method: Callable[..., Any]) -> Any:
    """Mark a method as overriding Inductor's, and fail if Inductor has no such method any more.

    Otherwise a release that renamed it would silently stop calling ours.
    """
    if not hasattr(lines.PythonWrapperCodegen, method.__name__):
        raise ImportError(
            f"shardwise cannot compile with torch {torch.__version__}, whose Inductor has no {method.__name__}. "
            'Install another release of either, or pass backend="eager".'
        )
    return method


class Wrapper(lines.PythonWrapperCodegen):
    """Writes wrapper code that has no C++ kernels and no CPU set-up in it, so that loading it builds nothing.

    The code calls each operator in `names` by that name, and calls `allocator` for CPU buffers of `large_bytes` or
    more. The kernels' text is collected in `cpp_kernels`.
    """

    def __init__(self, names: Mapping[OpOverload, str], allocator: str, large_bytes: float) -> None:
        self.cpp_kernels: dict[str, str] = {}
        self._allocator, self._large_bytes = allocator, large_bytes
        self._header, self._scratch = "", list[str]()
        self._externals = [op for op in V.graph.operations if isinstance(op, ir.ExternKernel)]
        for op in self._externals:
            op.python_kernel_name = names.get(op.op_overload) or _name_in_torch(op.python_kernel_name)  # type: ignore[arg-type]
        self._needs_inductor = any(
            getattr(op.op_overload, "namespace", None) in _REGISTERED_BY_INDUCTOR for op in self._externals
        )
        super().__init__()

    def completed(self, source: str) -> str:
        """Return the source with those lines of Inductor's set-up that it uses.

        The whole set-up would import Inductor, which takes over a second.
        """
        source = "\n".join([source, *self._scratch])
        used, kept = set(_names_in(compile(source, "", "exec"))), list[str]()
        for statement in reversed(ast.parse(self._header).body):
            code = compile(text := ast.unparse(statement), "", "exec")
            bound = _bound_names(statement)
            if self._needs_inductor or not bound or not used.isdisjoint(bound):
                kept.insert(0, text)
                used.update(code.co_names)
        return "\n".join([*kept, source])

    @_override
    def write_header(self) -> None:
        super().write_header()
        if V.graph.device_type == "cpu":
            self._header = self.imports.getvalue() + self.header.getvalue()
            self.imports.clear()
            self.header.clear()

    @_override
    def write_async_compile_wait(self) -> None:
        if V.graph.device_type != "cpu":
            super().write_async_compile_wait()

    @_override
    def write_constant(self, name: str, hashed: str) -> None:
        """Write nothing, since `inductor.load` puts the constants in the code's globals."""

    @_override
    def define_kernel(self, kernel_name: str, kernel_body: str, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("gpu", True):
            super().define_kernel(kernel_name, kernel_body, *args, **kwargs)
        else:  # The body is the call that would build the kernel.
            collector = SimpleNamespace(cpp_pybinding=lambda types, code: code)
            self.cpp_kernels[kernel_name] = eval(kernel_body, {"async_compile": collector})

    @_override
    def make_buffer_allocation(self, buffer: Any) -> str:
        if (nbytes := _plain_cpu_bytes(buffer)) is None or nbytes < self._large_bytes:
            return super().make_buffer_allocation(buffer)
        sizes, strides = map(self.codegen_python_shape_tuple, (buffer.get_size(), buffer.get_stride()))
        return f"{buffer.get_name()} = {self._allocator}({sizes}, {strides}, {buffer.get_dtype()})"

    @_override
    def run_wrapper_ir_passes(self, is_inference: bool) -> None:
        """Allocate small buffers that only one C++ kernel uses once, when the code is loaded.

        A kernel holds the GIL, so threads can share those buffers.
        """
        super().run_wrapper_ir_passes(is_inference)
        owners: dict[str, str] = {}  # Of small buffers, and of the parts of them that a concatenation writes.
        callers: dict[str, set[int]] = defaultdict(set)
        escaping = {*V.graph.get_output_names(), *(name for op in self._externals for name in _buffers_of(op))}
        for index, line in enumerate(self.lines):
            if isinstance(line, lines.AllocateLine):
                if (nbytes := _plain_cpu_bytes(line.node)) is not None and nbytes <= _MOST_SCRATCH_BYTES:
                    owners[line.node.get_name()] = line.node.get_name()
            elif isinstance(line, lines.ReinterpretLine) and line.node.get_name() in owners:
                owners[line.reused_as.get_name()] = owners[line.node.get_name()]
            elif isinstance(line, lines.ReuseLine):
                escaping.add(line.node.get_name())
            elif isinstance(line, lines.KernelCallLine):
                for name in owners.keys() & map(str, line.call_args):
                    callers[owners[name]].add(index)
                    if line.kernel_name not in self.cpp_kernels:
                        escaping.add(name)
        lasting = {owner for owner, calls in callers.items() if len(calls) == 1} - set(map(owners.get, escaping))
        kept = []
        for line in self.lines:
            if not isinstance(line, _MEMORY_LINES) or owners.get(line.node.get_name()) not in lasting:
                kept.append(line)
            elif isinstance(line, lines.AllocateLine):
                self._scratch.append(self.make_buffer_allocation(line.node))
            elif isinstance(line, lines.ReinterpretLine) and line.reused_as.get_name() not in V.graph.removed_buffers:
                self._scratch.append(f"{line.reused_as.get_name()} = {line.layout.view.codegen_reference()}")  # type: ignore[attr-defined]
        self.lines = kept


_MEMORY_LINES = lines.AllocateLine, lines.ReinterpretLine, lines.FreeIfNotReusedLine


def _name_in_torch(name: str | None) -> str | None:
    """Turn a name such as `extern_kernels.mm` into `torch.mm`, if they are the same function."""
    holder, _, short = (name or "").partition(".")
    is_same = holder == "extern_kernels" and getattr(extern_kernels, short) is getattr(torch, short, None)
    return f"torch.{short}" if is_same else name


def _buffers_of(op: ir.ExternKernel) -> list[str]:
    """Return the names of all buffers that the line which calls this kernel may mention."""
    return [op.get_name(), *(read.name for read in op.get_read_writes().reads), *op.get_mutation_names()]


def _plain_cpu_bytes(buffer: Any) -> int | None:
    """Return a buffer's size in bytes, or None unless it is unpinned, unpadded, of fixed size and on the CPU."""
    sizes = list(buffer.get_size())
    is_plain = buffer.get_device().type == "cpu" and not buffer.get_is_pinned()
    if not is_plain or sizes != list(V.graph.get_allocation_size(buffer)) or buffer.get_layout().get_free_symbol_uses():
        return None
    return int(math.prod(sizes) * buffer.get_dtype().itemsize)


def _bound_names(statement: ast.stmt) -> list[str]:
    """Return the names that an import or an assignment binds."""
    if isinstance(statement, (ast.Import, ast.ImportFrom)):
        return [alias.asname or alias.name.partition(".")[0] for alias in statement.names]
    return list(map(ast.unparse, statement.targets)) if isinstance(statement, ast.Assign) else []


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names that compiled code uses, also in the functions that it defines."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
