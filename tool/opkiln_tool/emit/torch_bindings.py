"""A package's `torch` subpackage: a typed function for each op, and a class for each optimiser."""

from ..graph.analysis import Analysis
from ..graph.opcodes import Opcode
from ..graph.updates import UpdateAnalysis
from ..schema.model import Axis, Input, InputKind, Schema
from .bindings import choice_subscript, fill_bounds, formula_lines, formula_paragraphs
from .signature import Argument, Signature, Words, optimizer_options, param_argument, reduction_argument
from .text import literal, pack, render

_TENSOR = "_bridge.Tensor"
_VERSION_DIGITS = 16


def emit_package(schema: Schema, header: list[str], builtin: bool) -> dict[str, str]:
    values = {"header": header, "schema": schema, "builtin": builtin}
    files = {
        "torch/__init__.py": render("torch_package.py", **values),
        "torch/_ops/__init__.py": render("header.py", **values),
    }
    if schema.optimizers:
        files["torch/optim.py"] = render("optim.py", **values)
    return files


def emit_op(analysis: Analysis, header: list[str], digest: str) -> dict[str, str]:
    op, native = analysis.declared, Signature(analysis)
    words = native.words
    inputs = [_input(item, native) for item in op.inputs]
    options = _options(analysis, words)
    settings = [*native.params, *options]
    # PyTorch's max and min also return indices when they are given a dim.
    selects = analysis.axis is Axis.ANY and all(
        case.results[0].op in (Opcode.MAX, Opcode.MIN) for case in analysis.cases
    )
    selects = selects and "indices" not in (argument.name for argument in (*inputs, *settings))
    positional = len(settings) if len(inputs) == 1 else 0
    keyword_only = [*settings[positional:], *native.carried, *native.seed]
    if selects:
        keyword_only.append(Argument("indices", f"{words['bool']} | None", "None"))
    arguments = [
        *map(str, [*inputs, *settings[:positional]]),
        *(["*"] if keyword_only else []),
        *map(str, keyword_only),
    ]
    text = render(
        "torch_op.py",
        header=header,
        op=op,
        w=words,
        summary=op.doc or f"The op ``{op.name}``.",
        formula=formula_paragraphs(op),
        arguments=arguments,
        result=native.result if op.state else native.result.replace(native.array, _TENSOR),
        bounds=fill_bounds(op.inputs),
        selects=selects,
        operator=f"_OPERATOR{choice_subscript(op.params)}.{'call_with_state' if op.state else 'call'}",
        call=[
            pack(item.name for item in op.inputs),
            pack(param.name for param in op.params if not param.choices),
            *(
                f"{option.name.removeprefix('_')}={option.name}"
                for option in (*options, *native.carried, *native.seed)
            ),
        ],
        version=literal(digest[:_VERSION_DIGITS]),
    )
    return {f"torch/_ops/{op.name}.py": text}


def emit_optimizer(analysis: UpdateAnalysis, header: list[str]) -> dict[str, str]:
    optimizer = analysis.optimizer
    names = [param.name for param in optimizer.params]
    words = Words([optimizer.name, *names])
    settings = [str(param_argument(param, words)) for param in optimizer.params]
    numbers = {param.name for param in optimizer.params if not param.choices}
    has_betas = {"beta1", "beta2"} <= numbers and "betas" not in names
    if has_betas:
        settings.append(f"betas: {words['tuple']}[{words['float']}, {words['float']}] | None = None")
    options = optimizer_options(optimizer, words)
    ignored = [
        f"{name}: {words['bool']} | None = None" for name in ("foreach", "fused") if not optimizer.uses(name)
    ]
    settings += [*map(str, options), *ignored]
    # After the learning rate PyTorch's optimisers have other settings in another order.
    positional = int(names[:1] == ["lr"])
    text = render(
        "torch_optimizer.py",
        header=header,
        optimizer=optimizer,
        w=words,
        summary=optimizer.doc or f"The optimiser ``{optimizer.name}``.",
        formula=formula_lines("Update", optimizer.update),
        arguments=[
            *settings[:positional],
            *(["*"] if len(settings) > positional else []),
            *settings[positional:],
        ],
        settings=[f"{literal(name)}: {name}" for name in (*names, *(option.name for option in options))],
        has_betas=has_betas,
    )
    return {f"torch/_ops/{optimizer.name}.py": text}


def _input(item: Input, native: Signature) -> Argument:
    if item.is_bound:
        return Argument(item.name, f"{_TENSOR} | {native.words['float']} | None", "None")
    if item.default is not None:
        return Argument(item.name, f"{_TENSOR} | None", "None")
    several = sum(other.kind is InputKind.PLAIN for other in native.op.inputs) > 1
    may_be_number = item.kind is InputKind.PLAIN and item.broadcast and several and item not in native.factors
    return Argument(item.name, f"{_TENSOR} | {native.words['float']}" if may_be_number else _TENSOR)


def _options(analysis: Analysis, words: Words) -> list[Argument]:
    op, options = analysis.op, []
    # With classes or weights, PyTorch may mean other dims than the last, so a call can say which it means.
    may_differ = not analysis.linear and any(
        item.kind in (InputKind.INDEX, InputKind.WEIGHT) for item in op.inputs
    )
    if analysis.axis is Axis.ONE and not analysis.has_parts:
        options.append(Argument("dim", "_rt.Axes", "None"))
    elif analysis.axis in (Axis.ONE, Axis.TIME) or (
        analysis.axis is Axis.LAST and may_differ and not analysis.has_parts
    ):
        options.append(Argument("dim", f"{words['int']} | None", "None"))
    if analysis.axis is Axis.ANY:
        taken = "keepdim" in [item.name for item in op.inputs] + [param.name for param in op.params]
        options.append(Argument("dim", "_rt.Axes", "None"))
        options.append(Argument("_keepdim" if taken else "keepdim", words["bool"], "False"))
    if op.dtype_argument:
        options.append(Argument("dtype", "_bridge.dtype | None", "None"))
    if op.loss:
        options.append(reduction_argument(words))
    return options
