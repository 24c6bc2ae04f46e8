"""An op's Python module: its functions, its `record_` function, and its description for the runtime."""

from collections.abc import Iterator, Sequence

from ..graph.analysis import Analysis, Case
from ..graph.higher import Higher
from ..graph.nodes import Node
from ..graph.opcodes import Opcode
from ..graph.programs import Role
from ..graph.updates import UpdateAnalysis, UpdateCase
from ..schema.model import Axis, Formula, Input, Param
from . import python, tables
from .python import Function
from .signature import Signature, Words, optimizer_options, param_argument
from .sizes import Sizes
from .text import call, docstring, lines, literal, pack, render


def emit_op(analysis: Analysis, higher: Sequence[Sequence[Higher]], header: list[str]) -> dict[str, str]:
    """`higher` has the kernels of each case's higher derivatives."""
    op, signature = analysis.op, Signature(analysis)
    functions, launchers = _launchers(analysis, higher)
    values = {**_calls(analysis, signature), **_recording(analysis, signature)}
    words, mixed = signature.words, ["Mixed"] if signature.has_mixed else []
    imports = [
        *(["import opkiln as _opkiln"] if any("_opkiln" in f.body[0] for f in functions) else []),
        "import opkiln_runtime as _rt",
        *(["import opkiln_runtime.linear as _linear"] if analysis.linear else []),
        f"from opkiln._tensor import {words.imported('ArrayT', *mixed, 'Tensor')}",
    ]
    text = render(
        "op.py",
        header=header,
        name=op.name,
        sig=signature,
        Tensor=words["Tensor"],
        doc=docstring(4, op.doc or f"The op ``{op.name}``.", formula_lines("Formula", op.formula)),
        backward_doc=_backward_doc(op.name, signature.floats),
        functions=functions,
        limits=_limits(op.name, op.params),
        op_description=tables.describe_op(analysis),
        tables=tables.shared_tables(analysis),
        launchers=launchers,
        imports=words.preamble("E741, E743", imports),
        **values,
    )
    return {f"_ops/{op.name}.py": text}


def _calls(analysis: Analysis, signature: Signature) -> dict[str, str]:
    """The parts of the template that its functions share."""
    op = analysis.declared
    names, grads = [item.name for item in op.inputs], _grads(analysis)
    params = pack(param.name for param in op.params if not param.choices)
    kernels = "_KERNELS" + choice_subscript(op.params)
    options = "".join(f", {option.by_keyword}" for option in signature.options)
    options += f", sizes={pack(analysis.size_params)}" if analysis.size_params else ""
    seed = ["*_seed"] if analysis.is_random else []
    prepare = [f'_seed: _rt.Dynamic = _rt.seed_operands("{op.name}", seed)'] if seed else []
    if _counts(analysis):
        prepare.append(f"_count = {kernels}.count({pack(names + seed)}, {params}{options})")
    tensor, needed = signature.words["Tensor"], ", wanted=_keys" if analysis.linear else ""
    return {
        "kernels": kernels,
        "record_backward": f"{kernels}.record_backward({tensor}"
        if analysis.linear
        else f"_rt.record_backward({tensor}, {kernels}",
        "params": params,
        "options": options,
        "wanted": ", wanted=wanted" if len(signature.floats) > 1 else "",
        "check_limits": lines(f"_check_{param.name}({param.name})" for param in op.params if param.limit),
        "fill_bounds": lines(fill_bounds(op.inputs)),
        "check_grads": f"{op.grad_name} = _OP.check_grads({op.grad_name})" if op.outputs else "",
        "choose_seed": "seed = _rt.fresh_seed() if seed is None else seed" if seed else "",
        "prepare": lines(prepare),
        "operands": pack(names + _extras(analysis)),
        "backward_operands": pack(names + grads + _extras(analysis)),
        "inputs_have_tensor": _any_tensor(names, signature.words),
        "operands_have_tensor": _any_tensor(names + grads, signature.words),
        "record_arguments": ", ".join([*names, *(item.name for item in signature.keywords), "out"]),
        "run_saving": f"_result, _statistics = {kernels}.forward_saving(_operands, {params}{options}{needed})"
        if _has_statistics(analysis)
        else f"_result = {kernels}.forward.run(_operands, {params}, out{options})",
    }


def _recording(analysis: Analysis, signature: Signature) -> dict[str, object]:
    """The parts of the template that record a call."""
    op, floats = analysis.declared, signature.floats
    names, grads = [item.name for item in op.inputs], _grads(analysis)
    indices = [name for name in names if name not in floats]
    mutable = [param.name for param in op.params if not param.choices]
    mutable += ["axis"] if analysis.axis in (Axis.ONE, Axis.ANY) else []
    statistics = ["*_statistics"] if _has_statistics(analysis) else []
    saved = floats if analysis.linear else [_saved(analysis, item) for item in analysis.float_inputs]
    passed = forwarded(analysis)
    detaches = [dtype and not dtype.has_gradient for dtype in op.result_dtypes]
    results = [f"_tensors[{index}]{'.detach()' if flag else ''}" for index, flag in enumerate(detaches)]
    return {
        "is_detached": is_detached(analysis),
        "floats": pack(floats),
        "snapshot_indices": lines(f"{name} = _rt.snapshot({name})" for name in indices),
        "freeze_settings": lines(f"{name} = _rt.frozen({name})" for name in mutable),
        "backward_arguments": ", ".join(
            f"{n}: _rt.Dynamic" for n in [op.grad_name, "wanted", *floats, *indices]
        ),
        "grad_has_tensor": _any_tensor(grads, signature.words),
        "saved_operands": (statistics or _counts(analysis))
        and pack(names + grads + _extras(analysis) + statistics),
        "backward_call": ", ".join([*names, op.grad_name, *(item.by_keyword for item in signature.keywords)]),
        "saved": ", ".join([*saved, *indices]),
        "backward": f"_rt.forwarding(_backward, {pack(map(str, passed))})" if passed else "_backward",
        "assign_results": "_tensors = " if any(detaches) else "return ",
        "return_results": f"return {pack(results)}" if any(detaches) else "",
    }


def _grads(analysis: Analysis) -> list[str]:
    return [f"*{analysis.op.grad_name}" if analysis.op.outputs else analysis.op.grad_name]


def _extras(analysis: Analysis) -> list[str]:
    """The operands after the inputs and the gradients."""
    count = ["_count" if _counts(analysis) else "None"] if analysis.op.loss and not analysis.linear else []
    return [*count, "*_seed"] if analysis.is_random else count


def _counts(analysis: Analysis) -> bool:
    return not analysis.linear and any(Role.COUNT in case.programs for case in analysis.cases)


def _has_statistics(analysis: Analysis) -> bool:
    """Whether the forward saves values for the backward. Those of a loss over linear are its gradients."""
    return bool(analysis.op.loss) if analysis.linear else any(case.statistics for case in analysis.cases)


def _any_tensor(names: Sequence[str], words: Words) -> str:
    """For one or two names, `isinstance` saves a call on every op."""
    if len(names) > 2 or len("".join(names)) >= 40 or words.hides("isinstance") or names[-1].startswith("*"):
        return f"_rt.any_tensor({', '.join(names)})"
    return " or ".join(f"isinstance({name}, {words['Tensor']})" for name in names)


def _backward_doc(name: str, floats: Sequence[str]) -> str:
    summary = f"``{name}`` in {', '.join(floats)}, given the gradient of its result."
    if len(floats) == 1:
        return docstring(4, f"The gradient of {summary}")
    return docstring(
        4,
        f"The gradients of {summary}",
        "One that is not ``wanted`` is None and is not computed. So is that of an absent input, a number or "
        "an integer array.",
    )


def _launchers(analysis: Analysis, higher: Sequence[Sequence[Higher]]) -> tuple[list[Function], str]:
    """The functions that the op's description refers to, and the expression for its launchers."""
    op, functions, by_choice = analysis.op, [], {}
    for case, derived in zip(analysis.cases, higher, strict=True):
        sizes = Sizes(case) if analysis.has_parts else None
        writer = python.GradientWriter(case, sizes)
        names: dict[Node, str] = {}  # equal gradients share a function
        gradients = () if analysis.linear else case.gradients  # `linear` has no higher derivatives
        for item, gradient in zip(analysis.float_inputs, gradients, strict=False):
            if gradient not in names:
                names[gradient] = f"_gradient{case.suffix}_of_{item.name}"
                writer.gradient(names[gradient], gradient)
        kernels = [*tables.describe_kernels(analysis, case, sizes)]
        launchers = call(
            "_rt.Launchers",
            *kernels,
            higher=[tables.describe_higher(kernel, case, sizes) for kernel in derived] or None,
            gradients=pack(names[gradient] for gradient in gradients),
        )
        if linear := analysis.linear:
            inputs = [*map(tables.describe_input, linear.op.inputs)]
            launchers = call(
                "_linear.LinearLaunchers", launchers, inputs=inputs, products=[*map(str, linear.products)]
            )
        by_choice[_key(case)] = launchers
        functions += writer.functions
        if sizes:
            lengths = [*(item.name for item in op.inputs if not item.kind.is_per_row), *analysis.size_params]
            arguments = ["_rows: _rt.Rows", *(f"{name}: _rt.Size" for name in lengths)]
            functions.append(
                Function(f"_measure{case.suffix}", arguments, sizes.body(lengths), "_rt.Measures")
            )
    if switches := [literal(param.name) for param in op.params if param.choices]:
        return functions, call("_rt.Choices", literal(op.name), pack(switches), by_choice)
    return functions, by_choice["()"]


def emit_optimizer(analysis: UpdateAnalysis, header: list[str]) -> dict[str, str]:
    optimizer, params = analysis.optimizer, analysis.optimizer.params
    words = Words([optimizer.name, *(param.name for param in params)])
    numbers = ["step", *(param.name for param in params if not param.choices)]
    typed = [f"{name}: _rt.Dynamic" for name in numbers]
    cases = {_key(case): _update_case(case) for case in analysis.cases}
    options = optimizer_options(optimizer, words)
    added = {param.name: param.default for param in params if param.name in optimizer.added_params}
    arguments = ["self", "params: _rt.Tree", *(str(param_argument(param, words)) for param in params)]
    arguments += ["*", *map(str, options)] if options else []
    text = render(
        "optimizer.py",
        header=header,
        name=optimizer.name,
        doc=docstring(
            4,
            optimizer.doc or f"The optimiser ``{optimizer.name}``.",
            formula_lines("Update", optimizer.update),
        ),
        functions=[
            Function(f"_scalars{case.suffix}", typed, python.scalars(case.scalars, case.names, numbers))
            for case in analysis.cases
        ],
        limits=_limits(optimizer.name, params),
        rule=call(
            "_rt.Rule",
            literal(optimizer.name),
            "__file__",
            state=[*map(literal, optimizer.state)],
            numbers=[*map(literal, numbers[1:])],
            limits={literal(param.name): f"_check_{param.name}" for param in params if param.limit},
            switches=[literal(param.name) for param in params if param.choices],
            variants=cases,
            options=[literal(option.name) for option in options],
            added={literal(name): literal(default) for name, default in added.items()} or None,
            pytorch_state={literal(ours): literal(theirs) for ours, theirs in optimizer.pytorch_state}
            or None,
        ),
        arguments=arguments,
        settings=[*(param.name for param in params), *(option.name for option in options)],
        imports=words.preamble("E741, E742", ["import opkiln_runtime as _rt"]),
    )
    return {f"_ops/{optimizer.name}.py": text}


def _update_case(case: UpdateCase) -> str:
    """The arguments of the runtime's `Update`."""
    kernel = [tables.describe_entry(case.program), str(len(case.scalars)), f"_scalars{case.suffix}"]
    state = ", ".join(map(literal, case.state))
    idle = ", ".join(f"{literal(name)}: {condition}" for name, condition in case.idle.items())
    return pack([*kernel, f"[{state}]", f"{{{idle}}}", str(case.reads_step)])


def formula_lines(title: str, formula: Formula) -> list[str]:
    if len(formula) == 1 and len(str(formula[0])) < 80:
        return [f"{title}: ``{formula[0]}``"]
    return [f"{title}::", "", *(f"    {line}" for line in formula)]


def _limits(owner: str, params: Sequence[Param]) -> Iterator[str]:
    for name, limit in ((param.name, str(param.limit)) for param in params if param.limit):
        yield f'_check_{name} = _rt.limit("{owner}", "{name}", {literal(limit)}, lambda {name}: {limit})'


def fill_bounds(inputs: Sequence[Input]) -> list[str]:
    return [
        f"{x.name} = {literal(x.default)} if {x.name} is None else {x.name}" for x in inputs if x.is_bound
    ]


def choice_subscript(params: Sequence[Param]) -> str:
    switches = [param.name for param in params if param.choices]
    return f"[{', '.join(switches)}]" if switches else ""


def _key(case: Case | UpdateCase) -> str:
    choices = [literal(choice) for choice in case.choices.values()]
    return choices[0] if len(choices) == 1 else pack(choices)


def saved_for(analysis: Analysis, item: Input) -> list[int]:
    """The indices of the gradients that read this input, which a tape must then save."""
    return [
        index
        for index in range(len(analysis.float_inputs))
        if _counts(analysis) or any(item.name in case.reads[index] for case in analysis.cases)
    ]


def _saved(analysis: Analysis, item: Input) -> str:
    """What the tape keeps of an input: the array, if a needed gradient reads it, or else its shape."""
    readers = saved_for(analysis, item)
    if len(readers) == len(analysis.float_inputs):
        return item.name
    like = f"_rt.like({item.name})"
    needed = " or ".join(f"_keys[{index}]" for index in readers)
    return f"{item.name} if {needed} else {like}" if readers else like


def is_detached(analysis: Analysis) -> bool:
    """Whether no result has a gradient. The tape then detaches it, since 0 * inf would give NaN."""
    op = analysis.op
    if all(dtype and not dtype.has_gradient for dtype in op.result_dtypes):
        return True
    results = (result for case in analysis.cases for result in case.results)
    return not (op.backward or op.loss) and all(result.op == Opcode.STOP_GRADIENT for result in results)


def forwarded(analysis: Analysis) -> list[int]:
    """The indices of the gradients that are the incoming gradient itself."""
    if analysis.op.outputs or analysis.op.loss or analysis.axis:
        return []
    indices = range(len(analysis.float_inputs))
    return [
        index for index in indices if all(case.gradients[index].op == Opcode.GRAD for case in analysis.cases)
    ]
