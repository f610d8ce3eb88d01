"""`numba.njit` with an on-disk cache that is keyed on everything that the machine code depends on.

numba's own `cache=True` checks only the file that defines the function, although callees and global constants from
other files are compiled into it. Here the key is a hash of the function's bytecode and options and, recursively, of
every global that it reads. An edit to any of those recompiles; an edit to a comment or another function does not.
The key holds no path, so checkouts can share one `NUMBA_CACHE_DIR`.
"""

import dis
import enum
import functools
import hashlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.dispatcher import Dispatcher

# Packages that numba implements itself: their versions stand for their contents.
_EXTERNAL_PACKAGES = frozenset({"numba", "numpy", "scipy", "llvmlite", *sys.stdlib_module_names})


def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Compile `function` in nopython mode on first call, and cache the result. Use as `@jit` or `@jit(nogil=True)`.

    Args:
        function: The function to compile, or None to get a decorator.
        options: Options of `numba.njit`, except `cache`. A callee that leaves `fastmath` or `error_model` unset
            inherits it from the caller that compiles it first, so set both on a function with differing callers.
    """
    if function is None:
        return functools.partial(jit, **options)
    dispatcher = numba.njit(**options)(function)
    if isinstance(dispatcher, Dispatcher):  # with NUMBA_DISABLE_JIT=1 it is the Python function
        dispatcher._cache = _DependencyCache(dispatcher)
    return dispatcher


class _DependencyCache(FunctionCache):
    """One file per function, signature and dependency hash. There is no index file for processes to race on."""

    def __init__(self, dispatcher: Any) -> None:
        super().__init__(dispatcher.py_func)
        self._dispatcher = dispatcher
        if numba.config.CACHE_DIR:
            self._cache_path = str(Path(numba.config.CACHE_DIR) / "scene4d")
        self._cache_file = _KeyedCacheFile(self.cache_path, "", None)

    def _index_key(self, signature: Any, codegen: Any) -> str:
        """Return the file name. Globals are read now, as numba reads them at compilation and not at import."""
        versions = (sys.version_info[:2], numba.__version__, np.__version__)
        target = (codegen.magic_tuple(), numba.config.BOUNDSCHECK, numba.config.OPT)
        argument_types = tuple(getattr(signature, "args", signature))
        description = _describe_value((versions, target, argument_types, self._dispatcher), {})
        return f"{self._dispatcher.__name__}-{hashlib.sha256(description.encode()).hexdigest()[:32]}.nbc"


class _KeyedCacheFile(IndexDataCacheFile):
    """Stores each entry under its key, with numba's serialisation and atomic write."""

    def load(self, key: str) -> Any:
        try:
            return self._load_data(key)
        except OSError:
            return None

    def save(self, key: str, data: Any) -> None:
        Path(self._cache_path).mkdir(parents=True, exist_ok=True)
        self._save_data(key, data)


def _describe_value(value: Any, visited: dict[int, int]) -> str:
    """Return a string that changes whenever `value` would compile differently, and is equal across processes.

    `visited` maps the id of each function described so far to its visit index, which ends recursion.
    """
    if isinstance(value, Dispatcher):
        options = _describe_value((value.targetoptions, value.locals), visited)
        return f"jit({options}, {_describe_value(value.py_func, visited)})"
    if isinstance(value, FunctionType) and not _is_external(value.__module__):
        return _describe_function(value, visited)
    if isinstance(value, numba.core.extending._Intrinsic):
        return _describe_value(value._defn, visited)
    if isinstance(value, numba.types.Dispatcher):
        return _describe_value(value.dispatcher, visited)
    if isinstance(value, numba.types.BaseTuple):
        return _describe_value((getattr(value, "instance_class", None), *value.types), visited)
    if isinstance(value, np.ndarray):
        return f"array({value.dtype}, {value.shape}, {hashlib.sha256(value.tobytes()).hexdigest()})"
    if isinstance(value, ModuleType):
        return f"module({value.__name__})"
    if isinstance(value, type | FunctionType):
        members = list(value) if isinstance(value, enum.EnumMeta) else getattr(value, "_fields", None)
        return f"{value.__module__}.{value.__qualname__}({members}, {getattr(value, '_field_defaults', None)})"
    if isinstance(value, dict):
        return _describe_value(sorted(value.items()), visited)
    if isinstance(value, set | frozenset):
        return str(sorted(_describe_value(item, visited) for item in value))
    if isinstance(value, tuple | list):
        items = ", ".join(_describe_value(item, visited) for item in value)
        return f"{getattr(value, '_fields', '')}({items})"
    if isinstance(value, CodeType):
        argument_names = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
        fields = (value.co_code, value.co_exceptiontable, value.co_names, argument_names, value.co_consts)
        return _describe_value(fields, visited)
    return f"{type(value).__name__}({value!r})"


def _describe_function(function: FunctionType, visited: dict[int, int]) -> str:
    """Describe the bytecode of `function`, and the defaults, closure variables and globals that it reads."""
    if id(function) in visited:
        return f"function#{visited[id(function)]}"
    visited[id(function)] = len(visited)
    code = function.__code__
    if function.__doc__ is not None and code.co_consts[:1] == (function.__doc__,):
        code = code.replace(co_consts=(None, *code.co_consts[1:]))
    closure_values = [cell.cell_contents for cell in function.__closure__ or ()]
    global_names, attribute_names = _find_loaded_names(function.__code__)
    global_values = [function.__globals__.get(name) for name in global_names]
    attribute_values = list(_iterate_module_attributes([*closure_values, *global_values], attribute_names, set()))
    identity = (function.__module__, function.__qualname__, function.__defaults__, function.__kwdefaults__)
    return _describe_value((identity, code, closure_values, global_values, attribute_values), visited)


@functools.cache
def _find_loaded_names(code: CodeType) -> tuple[list[str], list[str]]:
    """Return the sorted names of the globals, and of the attributes, that `code` and its nested functions load."""
    global_names = {item.argval for item in dis.get_instructions(code) if item.opname == "LOAD_GLOBAL"}
    attribute_names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            nested_global_names, nested_attribute_names = _find_loaded_names(constant)
            global_names.update(nested_global_names)
            attribute_names.update(nested_attribute_names)
    return sorted(global_names), sorted(attribute_names)


def _iterate_module_attributes(values: list[Any], names: list[str], visited_modules: set[str]) -> Iterator[Any]:
    """Yield what `module.name` and `module.submodule.name` can refer to, for each module among `values`."""
    for module in values:
        if not isinstance(module, ModuleType) or _is_external(module.__name__) or module.__name__ in visited_modules:
            continue
        visited_modules.add(module.__name__)
        attributes = [vars(module)[name] for name in names if name in vars(module)]
        yield from attributes
        yield from _iterate_module_attributes(attributes, names, visited_modules)


def _is_external(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _EXTERNAL_PACKAGES
