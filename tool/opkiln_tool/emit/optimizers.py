"""An optimiser's Python module: its class, and its rule for the runtime."""

from ..graph.updates import UpdateAnalysis, UpdateCase
from . import python
from .bindings import formula_lines, limit_checks
from .python import Function
from .signature import Words, optimizer_options, param_argument
from .steps import describe_entry
from .text import call, choice_key, docstring, literal, pack, render


def emit(analysis: UpdateAnalysis, header: list[str]) -> dict[str, str]:
    optimizer, params = analysis.optimizer, analysis.optimizer.params
    words = Words([optimizer.name, *(param.name for param in params)])
    numbers = ["step", *(param.name for param in params if not param.choices)]
    typed = [f"{name}: _rt.Dynamic" for name in numbers]
    cases = {choice_key(case.choices): _update_case(case) for case in analysis.cases}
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
        limits=limit_checks(optimizer.name, params),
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
    kernel = [describe_entry(case.program), str(len(case.scalars)), f"_scalars{case.suffix}"]
    state = ", ".join(map(literal, case.state))
    idle = ", ".join(f"{literal(name)}: {condition}" for name, condition in case.idle.items())
    return pack([*kernel, f"[{state}]", f"{{{idle}}}", str(case.reads_step)])
