"""The interpreter's machine code: compiled once, cached on disk, and called through ctypes.

numba has a cache of its own, but importing numba and loading from that takes about a second, in
every process. Loading the object file with llvmlite alone takes a tenth of that.
"""

import ctypes
import hashlib
import logging
import os
import platform
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import pyarrow as pa

from duckoutlier.engines.compiled.lowering import Bytecode
from duckoutlier.engines.compiled.opcodes import FRAME_LENGTH, REGISTER_STRIDE
from duckoutlier.explanations import reason_writer, suspect_selection
from duckoutlier.numerics import Array

_FLOATS, _INTEGERS, _BYTES = (f"CPointer({name})" for name in ("float64", "int64", "uint8"))
_INTEGER = "int64"
_PARAMETER_TYPES = {
    "run_bytecode": (
        *(_INTEGERS, _INTEGER),  # the code and its entry address
        *(_FLOATS, _INTEGER),  # the literals
        *(_FLOATS, _INTEGER),  # the parameters
        *(_INTEGERS, _INTEGER),  # the groups
        *(_FLOATS, _INTEGER, _INTEGER),  # the inputs and their strides
        *(_FLOATS, _FLOATS, _INTEGERS),  # the outputs, the registers and the stack
    ),
    "select_suspects": (_FLOATS, _FLOATS, *[_INTEGER] * 4, _FLOATS),
    "write_reasons": (
        *(_FLOATS, _INTEGER, _INTEGER),  # the records and the rows
        *(_BYTES, _INTEGERS, _INTEGER, _INTEGER),  # the texts and the options
        *(_BYTES, _INTEGERS),  # the output
    ),
}
"""The numba types of the parameters of each function that Python calls, by its name."""
_DIGEST_SIZE = hashlib.sha256().digest_size
_CACHE_LINE_BYTES = 64

logger = logging.getLogger(__name__)


class CompiledLibrary:
    """The compiled functions, loaded from `object_code`."""

    def __init__(self, object_code: bytes) -> None:
        import llvmlite.binding as llvm

        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_target_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        self._engine.finalize_object()
        self._functions = {}
        for name, type_names in _PARAMETER_TYPES.items():
            types = [
                ctypes.c_int64 if type_name == _INTEGER else ctypes.c_void_p
                for type_name in type_names
            ]
            # PYFUNCTYPE keeps the GIL. Reacquiring it would cost more than a batch's reasons do.
            function_type = ctypes.CFUNCTYPE if name == "run_bytecode" else ctypes.PYFUNCTYPE
            prototype = function_type(ctypes.c_int64, *types)
            self._functions[name] = prototype(self._engine.get_function_address(name))

    def call_function(self, function: Callable[..., int], *arguments: Array | int) -> int:
        """Call the compiled version of `function`. This method is a `KernelRunner`."""
        values = [
            _get_address(argument) if isinstance(argument, np.ndarray) else argument
            for argument in arguments
        ]
        return self._functions[function.__name__](*values)

    def run_bytecode(
        self, bytecode: Bytecode, inputs: Array, parameters: Array, group_ends: Array
    ) -> Array:
        """Return the outputs as (row, element). The GIL is released meanwhile.

        Args:
            inputs: (row, column), with the rows sorted by group.
            parameters: (group, parameter).
            group_ends: The index of the row after each group's last.
        """
        inputs = np.asarray(inputs, np.float64)
        parameters = np.ascontiguousarray(parameters, np.float64)
        group_ends = np.ascontiguousarray(group_ends, np.int64)
        outputs = np.empty((len(inputs), bytecode.output_width))
        registers = np.empty((bytecode.register_count + 1) * REGISTER_STRIDE)
        stack = np.empty(bytecode.procedure_count * FRAME_LENGTH, np.int64)
        unaligned_address = _get_address(registers)
        self._functions["run_bytecode"](
            _get_address(bytecode.instructions),
            bytecode.entry_address,
            _get_address(bytecode.literals),
            len(bytecode.literals),
            _get_address(parameters),
            parameters.shape[1],
            _get_address(group_ends),
            len(group_ends),
            inputs.ctypes.data,
            inputs.strides[0] // inputs.itemsize,
            inputs.strides[1] // inputs.itemsize,
            _get_address(outputs),
            unaligned_address + -unaligned_address % _CACHE_LINE_BYTES,
            _get_address(stack),
        )
        return outputs


_lock = threading.Lock()
_library: CompiledLibrary | None = None


def load_library(may_compile: bool) -> CompiledLibrary | None:
    """Return the compiled functions, or None if they are not cached and `may_compile` is false."""
    global _library
    may_compile = may_compile and os.environ.get("NUMBA_DISABLE_JIT", "0") == "0"
    with _lock:
        if _library is None:
            object_code = _read_cache() or (_compile_and_cache() if may_compile else None)
            if object_code is not None:
                _library = CompiledLibrary(object_code)
                logger.info("loaded the compiled interpreter")
        return _library


def _get_address(array: Array) -> int:
    return pa.py_buffer(array).address  # faster than array.ctypes.data


def _create_target_machine() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu_name, cpu_features = _get_host_cpu()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu_name, cpu_features, jit=True)


def _get_host_cpu() -> tuple[str, str]:
    import llvmlite.binding as llvm

    try:
        return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list the features on every platform
        return llvm.get_host_cpu_name(), ""


@cache
def _get_cache_path() -> Path:
    """Return the path of the cached object code.

    It is in the user's cache directory, so the installation may be read-only. Its name is a hash of
    the sources and the platform, so machines and installations can share that directory.
    """
    import llvmlite

    kernel_paths = [Path(str(module.__file__)) for module in (reason_writer, suspect_selection)]
    paths = [*sorted(Path(__file__).parent.glob("*.py")), *kernel_paths]
    sources = [path.read_bytes() for path in paths]
    identity = sources, llvmlite.__version__, sys.platform, platform.machine(), _get_host_cpu()
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    directory = os.environ.get("DUCKOUTLIER_CACHE_DIR")
    if not directory:
        directory = platformdirs.user_cache_dir("duckoutlier")
    return Path(directory, f"interpreter-{name}.bin")


def _read_cache() -> bytes | None:
    """Return the cached object code if it matches its checksum. LLVM crashes on corrupt code."""
    try:
        content = _get_cache_path().read_bytes()
    except OSError:
        return None
    checksum, object_code = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
    return object_code if hashlib.sha256(object_code).digest() == checksum else None


def _compile_and_cache() -> bytes:
    import llvmlite.binding as llvm

    from duckoutlier.engines.compiled import formatting, interpreter, jit

    start_time, path = time.perf_counter(), _get_cache_path()
    jit.make_callable(suspect_selection)
    jit.make_callable(reason_writer, replacements=formatting)
    module = llvm.parse_assembly("")
    for function in (
        interpreter.run_bytecode,
        suspect_selection.select_suspects,
        reason_writer.write_reasons,
    ):
        code = jit.compile_entry_point(function, _PARAMETER_TYPES[function.__name__])
        module.link_in(llvm.parse_assembly(code))
    object_code = _create_target_machine().emit_object(module)
    logger.info("compiled the interpreter in %.1f s", time.perf_counter() - start_time)
    # Without a writable cache, each process that needs the interpreter compiles it.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(object_code).digest() + object_code)
        os.replace(file.name, path)
    return object_code
