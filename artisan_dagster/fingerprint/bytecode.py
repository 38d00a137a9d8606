"""Hashes a function's bytecode, and lists the globals, closure variables and imports it uses.

Source files are unreliable, because a file can change after it was imported and a notebook cell has
none. Bytecode is normalized so that comments, docstrings and line breaks do not affect the digest.
"""

import dis
from bisect import bisect_left
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any

from artisan_dagster.core import identity
from artisan_dagster.fingerprint.stdlib_internals import list_exception_handlers

_PADDING = {"NOP", "EXTENDED_ARG", "RESUME", "NOT_TAKEN"}
_IGNORED_CLASS_NAMES = {"__doc__", "__firstlineno__", "__qualname__"}
_JUMPS = set(dis.hasjump)
_NAMED = {*dis.hasname, *dis.haslocal, *dis.hasfree}
_GLOBAL = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_LOCAL = {"LOAD_FAST", "LOAD_DEREF", "LOAD_FROM_DICT_OR_DEREF"}


@dataclass(frozen=True)
class Import:
    """An import inside a function. It binds `name`, or the top-level package if that is None."""

    module: str
    level: int
    name: str | None


@dataclass
class CodeAnalysis:
    """`paths` are the dotted names that the code reads, from a global or a closure variable."""

    digest: str = ""
    paths: dict[tuple[str, ...], None] = field(default_factory=dict)
    imports: dict[tuple[Import, tuple[str, ...]], None] = field(default_factory=dict)
    assigned_globals: set[str] = field(default_factory=set)
    assigned_nonlocals: set[str] = field(default_factory=set)


def _normalize_instructions(code: CodeType) -> list[tuple[int, str, Any, int]]:
    instructions: list[tuple[int, str, Any, int]] = []
    for instruction in dis.get_instructions(code):
        name = instruction.opname.replace("_BORROW", "").removesuffix("_CHECK")
        if name in _PADDING:
            continue
        if name == "PUSH_NULL" and instructions[-1][1] == "LOAD_ATTR":
            continue  # `module.f()` has this only if the import is in the same file or cell.
        if name == "STORE_NAME" and instruction.argval in _IGNORED_CLASS_NAMES:
            instructions.pop()
        elif name.count("_FAST") == 2:  # A superinstruction, emitted only within one line.
            first, _, second = name.partition("_FAST_")
            for half, variable in zip((f"{first}_FAST", second), instruction.argval, strict=True):
                instructions.append((instruction.offset, half, variable, -1))
        elif instruction.opcode in dis.hasconst:
            instructions.append(
                (instruction.offset, name, code.co_consts[instruction.arg or 0], instruction.opcode)
            )
        else:
            by_value = instruction.opcode in _NAMED or instruction.opcode in _JUMPS
            instructions.append(
                (
                    instruction.offset,
                    name,
                    instruction.argval if by_value else instruction.arg,
                    instruction.opcode,
                )
            )
    return instructions


def _encode_constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return _hash_code(value)
    if isinstance(value, tuple):
        return ["tuple", *map(_encode_constant, value)]
    if isinstance(value, frozenset):
        return ["set", *sorted(repr(_encode_constant(item)) for item in value)]
    return ascii(value)


def _hash_code(code: CodeType) -> str:
    instructions = _normalize_instructions(code)
    offsets = [step[0] for step in instructions]
    body = [
        (name, bisect_left(offsets, value) if opcode in _JUMPS else _encode_constant(value))
        for _, name, value, opcode in instructions
    ]
    handlers: list[list[int]] = []
    for *handler_offsets, depth in list_exception_handlers(code):
        start, end, target = (bisect_left(offsets, offset) for offset in handler_offsets)
        if start < end:
            handlers.append([start, end, target, depth])
    counts = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount)
    return identity.compute_digest(
        "code", body, handlers, counts, code.co_varnames, code.co_flags & 0x2AC
    )


def _builds_closure(instructions: list[tuple[str, Any]], index: int) -> bool:
    """Return whether a load only captures a variable for an inner function, analyzed separately."""
    end = index
    while instructions[end][0] == "LOAD_FAST":
        end += 1
    name, size = instructions[end]
    return (
        name == "BUILD_TUPLE"
        and 0 < end - index <= size
        and isinstance(inner := instructions[end + 1][1], CodeType)
        and instructions[index][1] in inner.co_freevars
    )


def _collect_names(
    code: CodeType, free: set[str], imported: dict[str, list[Import]], analysis: CodeAnalysis
) -> None:
    instructions = [(name, value) for _, name, value, _ in _normalize_instructions(code)]
    statement = None
    for index, (name, value) in enumerate(instructions):
        if name == "IMPORT_NAME":
            statement = Import(value, instructions[index - 2][1], None)
        elif name == "IMPORT_FROM" and statement:
            statement = Import(statement.module, statement.level, value)
        elif (
            name.startswith("STORE_")
            and statement
            and instructions[index - 1][0].startswith("IMPORT_")
        ):
            imported.setdefault(value, []).append(statement)
    for index, (name, value) in enumerate(instructions):
        if name in _GLOBAL or (name in _LOCAL and not _builds_closure(instructions, index)):
            end = index + 1
            while instructions[end][0] == "LOAD_ATTR":
                end += 1
            attributes = tuple(attribute for _, attribute in instructions[index + 1 : end])
            for source in imported.get(value, ()):
                analysis.imports[source, attributes] = None
            if name in _GLOBAL or value in free:
                analysis.paths[value, *attributes] = None
            if value == "globals":  # As in `globals()["name"]` and `globals().setdefault("name")`.
                operands = (
                    operand
                    for opname, operand in instructions[index : index + 4]
                    if "CONST" in opname
                )
                analysis.assigned_globals.update(key for key in operands if isinstance(key, str))
        elif name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            analysis.assigned_globals.add(value)
        elif name in ("STORE_DEREF", "DELETE_DEREF") and value in free:
            analysis.assigned_nonlocals.add(value)
        elif isinstance(value, CodeType):
            _collect_names(value, free & set(value.co_freevars), dict(imported), analysis)


@lru_cache(maxsize=4096)
def read_code(code: CodeType) -> CodeAnalysis:
    """Hash `code`, and list the names that it and its inner functions read and assign."""
    analysis = CodeAnalysis(_hash_code(code))
    _collect_names(code, set(code.co_freevars), {}, analysis)
    return analysis
