"""C for integer and floating-point arithmetic, comparisons and conversions."""

from collections.abc import Sequence

from .errors import UnknownPTX
from .operands import (
    HALVES,
    ROUNDING,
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

# {n} is the width in bits, {wide} the type of twice that width, {signed} 0 or 1.
INTEGER = {
    "add": "a + b",
    "add.sat": "CLAMP((s64)a + b, -0x80000000ll, 0x7fffffffll)",
    "sub": "a - b",
    "sub.sat": "CLAMP((s64)a - b, -0x80000000ll, 0x7fffffffll)",
    "mul.lo": "a * b",
    "mul.hi": "({wide})a * b >> {n}",
    "mul.wide": "({wide})a * b",
    "mad.lo": "a * b + c",
    "mad.hi": "(({wide})a * b >> {n}) + c",
    "mad.wide": "({wide})a * b + c",
    "mul24.lo": "(a << 8 >> 8) * (b << 8 >> 8)",
    "mad24.lo": "(a << 8 >> 8) * (b << 8 >> 8) + c",
    "sad": "(a < b ? b - a : a - b) + c",
    # The host traps on division by 0 and on the lowest value over -1. A GPU does not.
    "div": "b == 0 ? -1 : !({signed} && b == -1) ? a / b : -a",
    "rem": "b == 0 ? -1 : !({signed} && b == -1) ? a % b : 0",
    "abs": "a < 0 ? -a : a",
    "neg": "-a",
    "min": "MIN(a, b)",
    "max": "MAX(a, b)",
    "and": "a & b",
    "or": "a | b",
    "xor": "a ^ b",
    "not": "~a",
    "cnot": "!a",
    "lop3": "truth_table(a, b, c, d)",
    "shl": "b < {n} ? a << (b & ({n} - 1)) : 0",
    "shr": "b < {n} || {signed} ? a >> MIN(b, {n} - 1) : 0",
    "shf.l.wrap": "((u64)b << 32 | a) << (c & 31) >> 32",
    "shf.l.clamp": "((u64)b << 32 | a) << MIN(c, 32) >> 32",
    "shf.r.wrap": "((u64)b << 32 | a) >> (c & 31)",
    "shf.r.clamp": "((u64)b << 32 | a) >> MIN(c, 32)",
    "popc": "__builtin_popcountll(a)",
    "clz": "{n} - 1 - highest_bit(a)",
    "bfind": "(u32)highest_bit(a < 0 ? ~a : a)",
    "bfind.shiftamt": "s32 top = highest_bit(a < 0 ? ~a : a); (u32)(top < 0 ? top : {n} - 1 - top)",
    "brev": "reverse_bits(a) >> (64 - {n})",
    "bfe": "extract_field(a, b, c, {signed})",
    "bfi": "insert_field(a, b, c, d)",
    "prmt": "permute(a, b, c)",
}
# From this source on, operands are bit counts, which are u32 whatever the type.
FIRST_COUNT = {"shl": 1, "shr": 1, "bfe": 1, "bfi": 2}

# On unsigned 128-bit sums, whose bit {n} is the carry or the borrow.
CARRYING = {
    "add": "(u128)(u{n})a + (u{n})b + {carry}",
    "sub": "(u128)(u{n})a - (u{n})b - {carry}",
    "mad.lo": "(u128)(u{n})(a * b) + (u{n})c + {carry}",
    "mad.hi": "(u128)(u{n})(({wide})a * b >> {n}) + (u{n})c + {carry}",
}

# {t} is the type that is computed in, {f} its suffix for built-in functions.
FLOAT = {
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "div": "a / b",
    "rcp": "1 / a",
    "sqrt": "__builtin_sqrt{f}(a)",
    "fma": "__builtin_fma{f}(a, b, c)",
    "mad": "__builtin_fma{f}(a, b, c)",
    "neg": "-a",
    "abs": "__builtin_fabs{f}(a)",
    "copysign": "__builtin_copysign{f}(b, a)",
    "min": "min_{t}(a, b)",
    "max": "max_{t}(a, b)",
    "min.NaN": "(a != a) | (b != b) ? a + b : min_{t}(a, b)",
    "max.NaN": "(a != a) | (b != b) ? a + b : max_{t}(a, b)",
}
FLOAT_BY_TYPE = {
    "f32": {
        "ex2.approx": "approx_ex2(a)",
        "rcp.approx": "approx_rcp(a)",
        **{f"{name}.approx": f"gpu_{name}(a)" for name in ("lg2", "rsqrt", "sqrt", "tanh", "sin", "cos")},
        "div.approx": "approx_div(a, b)",
        "div.full": "approx_div_full(a, b)",
    },
    "f64": {
        "rcp.approx.ftz": "gpu_coarse_rcp(a)",
        "rsqrt.approx.ftz": "gpu_coarse_rsqrt(a)",
        "rsqrt.approx": "1 / __builtin_sqrt(a)",
    },
    **{
        kind: {
            "fma": "gpu_sticky_sum(a * b, c)",
            "ex2.approx": f"gpu_half_ex2(a, {kind.upper()})",
            "tanh.approx": f"gpu_half_tanh(a, {kind.upper()})",
        }
        for kind in HALVES
    },
}

COMPARISONS = {
    "eq": "a == b",
    "lt": "a < b",
    "le": "a <= b",
    "gt": "a > b",
    "ge": "a >= b",
    "ne": "(a < b) | (a > b)",
    "lo": "a < b",
    "ls": "a <= b",
    "hi": "a > b",
    "hs": "a >= b",
    "equ": "!((a < b) | (a > b))",
    "neu": "a != b",
    "ltu": "!(a >= b)",
    "leu": "!(a > b)",
    "gtu": "!(a <= b)",
    "geu": "!(a < b)",
    "num": "(a == a) & (b == b)",
    "nan": "(a != a) | (b != b)",
}
CONNECTIVES = {"and": "&", "or": "|", "xor": "^"}
TRUE_BITS = {"f32": "0x3f800000", "f16": "0x3c00", "bf16": "0x3f80"}

CLASSES = {
    "finite": "__builtin_isfinite(a)",
    "infinite": "__builtin_isinf(a) != 0",
    "number": "a == a",
    "notanumber": "a != a",
    "normal": "__builtin_isnormal(a) || a == 0",  # PTX counts zero as normal
    "subnormal": "__builtin_isfinite(a) && !__builtin_isnormal(a) && a != 0",
}

TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
LARGEST = {"f16": "65504.0f", "bf16": "0x1.fep127f"}


def _lookup(table: dict[str, str], key: str) -> str:
    if key not in table:
        raise UnknownPTX("opcode")
    return table[key]


def _wide(kind: str) -> str:
    return f"{storage(kind)[0]}{2 * bits(kind)}"


def _limits(kind: str) -> tuple[str, str]:
    if kind[0] == "s":
        return f"(-{2 ** (bits(kind) - 1) - 1}ll - 1)", f"{2 ** (bits(kind) - 1) - 1}ll"
    return "0", f"{2 ** bits(kind) - 1}ull"


def _in_mode(mode: str, statements: str) -> str:
    return statements if mode in ("", "rn") else f"ROUNDED({ROUNDING[mode]}, {statements})"


def _pack(parts: Sequence[str]) -> str:
    return " | ".join(f"({part}) << {16 * index}" for index, part in enumerate(parts))


def compute(op: Opcode, target: Operand, *sources: Operand) -> str:
    """Any instruction that is a row of the tables above."""
    if is_float(op.type):
        return _float(op, target, sources)
    if "cc" in op.modifiers or op.name in ("addc", "subc", "madc"):
        return _carrying(op, target, sources)
    kind, key = op.type, op.take_rest()
    formula = _lookup(INTEGER, key).format(n=bits(kind), wide=_wide(kind), signed=int(kind[0] == "s"))
    result = _wide(kind) if key.endswith(".wide") else kind
    kinds = [kind, kind, result, kind][: FIRST_COUNT.get(key, 4)] + ["u32"] * 4
    values = [read(source, source_kind) for source, source_kind in zip(sources, kinds, strict=False)]
    return loop(put(target, encode(bind(formula, values), result)))


def _carrying(op: Opcode, target: Operand, sources: Sequence[Operand]) -> str:
    kind, carry = op.type, "w->carry[l]" if op.name.endswith("c") else "0"
    keep = f"w->carry[l] = sum >> {bits(kind)} & 1" if op.take("cc") else ""
    op.name = op.name.removesuffix("c")
    formula = _lookup(CARRYING, op.take_rest()).format(n=bits(kind), wide=_wide(kind), carry=carry)
    total = bind(formula, [read(source, kind) for source in sources])
    return f"ACTIVE(u128 sum = {total}; {put(target, encode('sum', kind))} {keep})"


def _float(op: Opcode, target: Operand, sources: Sequence[Operand]) -> str:
    kind = op.type.removesuffix("x2")
    ftz = kind != "f64" and bool(op.take("ftz"))
    mode = op.take("rn") if kind in HALVES else op.take(*ROUNDING)
    clamp = {"sat": "SATURATE", "relu": "RELU", "": ""}[op.take("sat", "relu")]
    formula = _lookup(FLOAT | FLOAT_BY_TYPE[kind], op.take_rest())
    formula = formula.format(t="f32", f="f") if kind == "f32" else formula.format(t="f64", f="")

    def result(operands: Sequence[Operand]) -> str:
        values = [f"{'(f64)' * (kind in HALVES)}{read(operand, kind, ftz)}" for operand in operands]
        if op.name in ("min", "max") and len(values) == 3:
            values = [bind(formula, values[:2]), values[2]]
        value = f"{clamp}({bind(formula, values)})"
        if kind == "f32" and op.name in ("copysign", "neg", "abs"):
            return f"f32_bits({value})"  # these only touch the sign, even of a NaN
        return encode(value, kind, ftz)

    if op.type.endswith("x2"):
        return loop(put(target, _pack([result(part) for part in zip(*map(halves, sources), strict=True)])))
    return _in_mode(mode, loop(put(target, result(sources))))


def compare(op: Opcode, target: Operand, left: Operand, right: Operand, other: Operand = "") -> str:
    """`setp` and `set`."""
    kind, ftz = op.types[-1].removesuffix("x2"), bool(op.take("ftz"))
    formula, connective = COMPARISONS[op.need(COMPARISONS)], op.take(*CONNECTIVES)
    packed = op.types[-1].endswith("x2")
    pairs = list(zip(halves(left), halves(right), strict=True)) if packed else [(scalar(left), scalar(right))]
    tests = [bind(formula, [read(value, kind, ftz) for value in pair]) for pair in pairs]
    if op.name == "setp" and not packed:
        tests.append(f"!{tests[0]}")
    if connective:
        tests = [f"({test} {CONNECTIVES[connective]} {read(other, 'pred')})" for test in tests]
    if op.name == "setp":
        # Both tests come first, since a target may also be the predicate that they read.
        targets = list(enumerate(group(target)))
        declarations = "".join(f"u32 test{index} = {tests[index]}; " for index, _ in targets)
        return loop(declarations + " ".join(put(name, f"test{index}") for index, name in targets))
    true = TRUE_BITS.get(op.types[0].removesuffix("x2"), "0xffffu" if packed else "~0u")
    return loop(put(target, _pack([f"{test} ? (u32){true} : 0" for test in tests])))


def select(op: Opcode, target: Operand, first: Operand, second: Operand, choice: Operand) -> str:
    """`selp` and `slct`."""
    if op.name == "selp":
        test = read(choice, "pred")
    else:
        test = f"{read(choice, op.types[1], bool(op.take('ftz')))} >= 0"
    values = [read(value, storage(op.types[0])) for value in (first, second)]
    return loop(put(target, bind("c ? a : b", [*values, test])))


def classify(op: Opcode, target: Operand, source: Operand) -> str:
    return loop(put(target, bind(CLASSES[op.need(CLASSES)], [read(source, op.type)])))


def convert(op: Opcode, target: Operand, *sources: Operand) -> str:
    if len(op.types) != 2 or len(sources) != 1 + op.types[0].endswith("x2"):
        raise UnknownPTX("conversion")
    result, kind = op.types[0].removesuffix("x2"), op.types[1]
    ftz = bool(op.take("ftz"))
    values = [read(source, kind, ftz and kind == "f32") for source in sources]
    if whole := op.take(*TO_WHOLE):
        values = [f"__builtin_{TO_WHOLE[whole]}{'f' * (kind != 'f64')}({value})" for value in values]
    if not is_float(result):
        return loop(put(target, _to_integer(op, values[0], kind, result)))

    mode = op.take(*ROUNDING) or "rn"
    if not is_float(kind) and (mode != "rn" or result in HALVES):
        if result == "f64":
            return _in_mode(mode, loop(put(target, encode(f"gpu_integer_to_f64({values[0]})", result))))
        values = [f"gpu_sticky_integer({values[0]})"]
    if clamp := op.take("sat", "relu"):
        values = [f"{'SATURATE' if clamp == 'sat' else 'RELU'}({value})" for value in values]
    if result in HALVES:
        if op.take("satfinite"):
            values = [f"KEEP_FINITE({value}, {LARGEST[result]})" for value in values]
        if (kind, mode) == ("f32", "rn"):
            parts = [f"nearest_{result}({value})" for value in values]
        else:
            parts = [f"gpu_narrow({value}, {result.upper()}, {ROUNDING[mode]})" for value in values]
        return loop(put(target, _pack(parts[::-1])))
    if values[0].startswith("gpu_sticky"):
        # The sticky value must be made while the host still rounds to nearest.
        rounding = _in_mode(mode, f"ACTIVE({put(target, encode('sticky[l]', result))})")
        return f"f64 sticky[32]; ACTIVE(sticky[l] = {values[0]}) {rounding}"
    return _in_mode(mode, loop(put(target, encode(values[0], result, ftz))))


def _to_integer(op: Opcode, value: str, kind: str, result: str) -> str:
    low, high = _limits(result)
    saturate = op.take("sat")
    if is_float(kind):
        on_nan = f"1ull << {bits(result) - 1}" if kind == "f64" or bits(result) == 64 else "0"
        return f"TO_INTEGER({result}, {value}, {low}, {high}, {on_nan})"
    return encode(f"CLAMP((s128){value}, (s128){low}, (s128){high})" if saturate else value, result)
