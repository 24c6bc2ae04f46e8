"""Turns one form of instruction into the body of a C step: moves, memory, control flow, collectives."""

import inspect
import re
from collections.abc import Callable
from functools import cache

from . import arithmetic
from .errors import UnknownPTX
from .operands import (
    SINK,
    Opcode,
    Operand,
    bind,
    bits,
    encode,
    group,
    halves,
    is_float,
    loop,
    put,
    read,
    scalar,
    storage,
)

# The address operand of a load from a fixed place in the kernel's parameters.
FIXED_PARAMETER = "PARAMETER"

# Constant variables are allocated as global ones are, and a call's parameters are local variables.
SPACES = {
    "global": "GLOBAL",
    "const": "GLOBAL",
    "local": "LOCAL",
    "param": "PARAM | LOCAL",
    "shared": "SHARED",
    "shared::cta": "SHARED",
    "param::entry": "PARAM",
    "param::func": "LOCAL",
}
ORDERINGS = ("volatile", "relaxed", "acquire", "release", "acq_rel", "sc")
SCOPES = ("cta", "gpu", "gl", "sys")
_CACHE_HINT = re.compile(r"nc|ca|cg|cs|lu|cv|wb|wt|weak|L[12]::(evict_\w+|no_allocate|cache_hint|\d+B)")

ATOMICS = {
    "add": "a + b",
    "min": "MIN(a, b)",
    "max": "MAX(a, b)",
    "and": "a & b",
    "or": "a | b",
    "xor": "a ^ b",
    "exch": "(void)a; b",
    "cas": "a == b ? c : a",
    "inc": "a >= b ? 0 : a + 1",
    "dec": "a == 0 || a > b ? b : a - 1",
}
VOTES = {
    "all": "(yes & PEERS) == PEERS",
    "any": "(yes & PEERS) != 0",
    "uni": "(yes & PEERS) == PEERS || (yes & PEERS) == 0",
    "ballot": "yes & PEERS",
}
BARRIER_RESULTS = {"popc": "gpu_votes[1]", "and": "gpu_votes[0] == 0", "or": "gpu_votes[1] != 0"}


def _move(op: Opcode, target: Operand, source: Operand) -> str:
    if isinstance(target, str) and isinstance(source, str):
        return loop(put(target, read(source, "pred" if op.type == "pred" else storage(op.type))))
    whole = f"u{max(bits(op.type), 32)}"
    targets, sources = group(target), group(source)
    taken, given = bits(op.type) // len(sources), bits(op.type) // len(targets)
    joined = " | ".join(f"({whole})(u{taken}){part} << {i * taken}" for i, part in enumerate(sources))
    parts = " ".join(put(part, f"(u{given})(whole >> {i * given})") for i, part in enumerate(targets))
    return loop(f"{whole} whole = {joined}; {parts}")


def _convert_address(op: Opcode, target: Operand, source: Operand) -> str:
    op.take("to")
    op.need(SPACES)
    return _move(op, target, source)  # every space uses the generic addresses


def _locate(op: Opcode, address: Operand, count: int, access: str) -> str:
    space = SPACES.get(op.take(*SPACES), "GENERIC")
    if op.take(*ORDERINGS):
        access += " | VOLATILE"
    op.take(*SCOPES)
    op.modifiers = [modifier for modifier in op.modifiers if not _CACHE_HINT.fullmatch(modifier)]
    if count > 1:
        op.need([f"v{count}"])
    if address == FIXED_PARAMETER:
        return ""
    return f"LOCATE({scalar(address)}, {space}, {count * bits(op.type) // 8}, {access}) "


def _load(op: Opcode, target: Operand, address: Operand, _cache_policy: Operand = "") -> str:
    targets, cell = group(target), "PARAMETER" if address == FIXED_PARAMETER else "CELL"
    moves = " ".join(put(name, f"{cell}({storage(op.type)}, {i})") for i, name in enumerate(targets))
    return _locate(op, address, len(targets), "LOAD") + loop(moves)


def _store(op: Opcode, address: Operand, source: Operand, _cache_policy: Operand = "") -> str:
    moves = "; ".join(f"CELL({storage(op.type)}, {i}) = {value}" for i, value in enumerate(group(source)))
    return _locate(op, address, len(group(source)), "STORE") + loop(moves)


def _atomic(op: Opcode, target: Operand, address: Operand, *sources: Operand) -> str:
    kind, formula = op.type.removesuffix("x2"), ATOMICS[op.need(ATOMICS)]
    op.take("noftz")
    ftz = kind == "f32" and "shared" not in op.modifiers

    def result(*operands: Operand) -> str:
        values = [f"{'(f64)' * is_float(kind)}{read(operand, kind, ftz)}" for operand in operands]
        return encode(bind(formula, values), kind, ftz)

    if op.type.endswith("x2"):
        low, high = (result(*part) for part in zip(*map(halves, ("old", *sources)), strict=True))
        new = f"{low} | {high} << 16"
    else:
        new = result("old", *sources)
    cell = f"CELL({storage(op.type)}, 0)"
    return _locate(op, address, 1, "ATOMIC") + loop(f"LET old = {cell}; {cell} = {new}; {put(target, 'old')}")


def _reduce(op: Opcode, address: Operand, source: Operand) -> str:
    return _atomic(op, SINK, address, source)


def _fence(op: Opcode) -> str:
    op.take(*ORDERINGS)
    op.need(SCOPES)
    return "gpu_fence()"


def _prefetch(op: Opcode, _address: Operand) -> str:
    op.take_rest()
    return ""


def _cache_policy(op: Opcode, target: Operand, *_extent: Operand) -> str:
    op.take_rest()
    return loop(put(target, "0"))


def _shuffle(
    op: Opcode, target: Operand, value: Operand, lane: Operand, clamp: Operand, mask: Operand
) -> str:
    op.need(["sync"])
    mode = op.need(["up", "down", "bfly", "idx"]).upper()
    results = " ".join(map(put, group(target), ("received", "in_range")))
    return f"GATHER({mask}) SHUFFLE({mode}, {value}, {lane}, {clamp}, {results})"


def _vote(op: Opcode, target: Operand, predicate: Operand, mask: Operand) -> str:
    op.need(["sync"])
    result = loop(put(target, VOTES[op.need(VOTES)]))
    return f"GATHER({mask}) u32 yes = BALLOT({read(predicate, 'pred')}); {result}"


def _match(op: Opcode, target: Operand, value: Operand, mask: Operand) -> str:
    op.need(["sync"])
    results = (
        ("total",) if op.need(["any", "all"]) == "any" else ("total == PEERS ? total : 0", "total == PEERS")
    )
    finish = " ".join(map(put, group(target), results))
    return f"GATHER({mask}) FOLD({storage(op.type)}, {value}, 0u, total | (u32)(peer == own) << k, {finish})"


def _warp_reduce(op: Opcode, target: Operand, value: Operand, mask: Operand) -> str:
    op.need(["sync"])
    if is_float(op.type):
        raise UnknownPTX("type")
    combined = bind(ATOMICS[op.need(["add", "min", "max", "and", "or", "xor"])], ["total", "peer"])
    fold = f"{storage(op.type)}, {value}, own, k == l ? total : {combined}, {put(target, 'total')}"
    return f"GATHER({mask}) FOLD({fold})"


def _barrier(op: Opcode, *operands: Operand) -> str:
    """Barriers with a thread count are left out: they are for warps that do different jobs."""
    op.take("cta")
    op.take("aligned")
    if op.take("cluster"):  # here a thread arrives only as it waits, which is as late as it may
        is_wait = op.need(["arrive", "wait"]) == "wait"
        op.take("acquire" if is_wait else "release")
        return "CLUSTER_BARRIER" if is_wait else ""
    kind = op.need(["warp", "red", "sync"])
    if len(operands) != (3 if kind == "red" else 1):
        raise UnknownPTX("operand count")
    if kind == "warp":
        op.need(["sync"])
        return f"GATHER({operands[0]}) gpu_sync_warp(w)"
    if kind == "red":
        op.need(BARRIER_RESULTS)
        return f"BARRIER({read(operands[2], 'pred')})"
    return "BARRIER(0)"


def _barrier_result(op: Opcode, target: Operand) -> str:
    return loop(put(target, BARRIER_RESULTS[op.need(BARRIER_RESULTS)]))


def _branch(op: Opcode, predicate: Operand = "1") -> str:
    return f"BRANCH({read(predicate, 'pred')})"


TRANSLATORS: dict[str, Callable[..., str]] = {
    "mov": _move,
    "cvta": _convert_address,
    "ld": _load,
    "ldu": _load,
    "st": _store,
    "atom": _atomic,
    "red": _reduce,
    "membar": _fence,
    "fence": _fence,
    "prefetch": _prefetch,
    "createpolicy": _cache_policy,
    "shfl": _shuffle,
    "vote": _vote,
    "match": _match,
    "redux": _warp_reduce,
    "activemask": lambda op, target: loop(put(target, "w->active")),
    "bar": _barrier,
    "barrier": _barrier,
    "exit": lambda op: "EXIT",
    "trap": lambda op: 'FAULT("trap")',
    "cvt": arithmetic.convert,
    "set": arithmetic.compare,
    "setp": arithmetic.compare,
    "selp": arithmetic.select,
    "slct": arithmetic.select,
    "testp": arithmetic.classify,
    # Not PTX: program.py expresses control flow in these.
    "$branch": _branch,
    "$jump_table": lambda op, choice: f"JUMP_TABLE({choice})",
    "$barrier_result": _barrier_result,
    "$failed_assertion": lambda op: 'FAULT("failed assertion")',
    "$unknown": lambda op: 'FAULT("unknown instruction")',
}


@cache
def step_body(opcode: str, operands: tuple[Operand, ...]) -> str:
    """C for `opcode`. Which registers it names is left to the step's slots, so kernels share the result."""
    op = Opcode(opcode)
    translator = TRANSLATORS.get(op.name, arithmetic.compute)
    try:
        inspect.signature(translator).bind(op, *operands)
    except TypeError:
        raise UnknownPTX("operand count") from None
    body = translator(op, *operands)
    if op.modifiers:
        raise UnknownPTX(f"modifier .{op.modifiers[0]}")
    return body
