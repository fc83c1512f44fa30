"""How numba compiles this package's functions. It is imported only when the cache lacks them."""

import inspect
import re
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeVar, cast

import numba
from numba.extending import overload

Function = TypeVar("Function", bound=Callable[..., Any])

_NO_WRAPPER_OPTIONS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_RUNTIME_DECLARATION = re.compile(
    r'^declare ([^@\n]*@"?(?:numba_|NRT_|_?Py)\w+"?\(.*\)).*$', re.MULTILINE
)


def compile_inline(function: Function) -> Function:
    """Decorate a short function that compiled loops call. A call would stop their vectorization."""
    return cast(
        Function, numba.njit(error_model="numpy", forceinline=True, **_NO_WRAPPER_OPTIONS)(function)
    )


def compile_function(function: Function) -> Function:
    """Decorate any other function that compiled code calls."""
    return cast(Function, numba.njit(error_model="numpy", **_NO_WRAPPER_OPTIONS)(function))


def compile_into_caller(function: Function) -> Function:
    """Decorate a function with one caller. LLVM optimizes all that a function calls once more, so
    each level of calls adds seconds to the compilation."""
    return cast(Function, numba.njit(inline="always")(function))


def make_callable(module: ModuleType, replacements: ModuleType | None = None) -> None:
    """Let compiled code call the plain Python functions of `module`. A function of the same name
    in `replacements` is compiled in place of one."""
    for name, function in inspect.getmembers(module, inspect.isfunction):
        if function.__module__ == module.__name__:
            _register_implementation(function, getattr(replacements, name, function))


def _register_implementation(
    function: Callable[..., Any], implementation: Callable[..., Any]
) -> None:
    @overload(function, jit_options={"error_model": "numpy"}, strict=False)  # type: ignore[untyped-decorator]
    def get_implementation(*_types: Any) -> Callable[..., Any]:
        return implementation


def compile_entry_point(function: Callable[..., int], parameter_types: Sequence[str]) -> str:
    """Return the LLVM IR of a C function with the name of `function`, which needs no numba.

    `function` must neither raise nor allocate. `parameter_types` are in numba's notation.
    """
    compiled = numba.cfunc(f"int64({', '.join(parameter_types)})", error_model="numpy")(function)
    module = compiled.inspect_llvm().replace(compiled.native_name, function.__name__)
    # numba's wrapper calls its runtime to report an exception, which cannot happen here.
    return _RUNTIME_DECLARATION.sub(r"define internal \1 { unreachable }", module)
