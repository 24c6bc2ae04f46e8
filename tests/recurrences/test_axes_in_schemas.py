"""What the generator says about axes and states that do not fit."""

import pytest

from opkiln_tool.generate import analyse_schema
from opkiln_tool.schema.problems import SchemaError

SCAN = {
    "inputs": ["x", "a"],
    "axes": {"x": "time channel", "a": "channel n", "h": "channel n", "result": "time channel"},
    "row": "n",
    "state": ["h"],
    "formula": ["h = a * h + x", "sum(h)"],
}


def with_axes(**axes):
    return {"axes": {name: text for name, text in (SCAN["axes"] | axes).items() if text is not None}}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (with_axes(a=None), '"axes" lacks "a"'),
        (with_axes(result=None, results="time"), 'no input, state or result; did you mean "result"?'),
        (with_axes(x="time, channel"), "with spaces between them, and no commas"),
        (with_axes(x="time channel channel"), '"x" has the axis "channel" twice'),
        (with_axes(h="chanel n"), 'no input has the axis "chanel", so it has no length; did you mean'),
        (with_axes(result="channel"), '"result" needs the axis "time"'),
        (with_axes(h="time channel n"), 'cannot have the axis "time"'),
        ({"row": "time"}, '"row" cannot be "time"'),
        ({"row": "m"}, 'no input has the axis "m"'),
        ({"axes": None}, '"row" names one of the "axes", and the op has none'),
        ({"axis": "last"}, 'takes no "axis"'),
        ({"loss": True}, 'a recurrence takes no "loss"'),
        ({"backward": {"x": "grad"}}, "call that op here"),
        ({"formula": "sum(h * a + x)"}, 'the formula never assigns "h"'),
        ({"params": {"reverse": 1}}, 'the name "reverse" is reserved'),
        ({"params": {"h": 1}}, '"h" is already the name of a param'),
        ({"inputs": ["x", {"name": "a", "kind": "row"}]}, "cannot have the row's axis"),
        ({"inputs": ["x", {"name": "a", "kind": "channel"}]}, "cannot be of kind: channel"),
        ({"formula": ["h = a * h + x", "h"]}, '"result" varies over the axis "n", which it lacks'),
        (with_axes(h="n"), '"h" varies over the axis "channel", which it lacks'),
        (with_axes(a="chanel n"), 'or correct the axes of "a"'),
        (with_axes(result="time"), '"result" varies over the axis "channel", which it lacks'),
        ({"formula": ["h = h + linear_recurrence(x, a)", "x"]}, "is a recurrence, which no formula can call"),
        ({"formula": ["h = h + a", "cumsum(x)"]}, "give the op state: [total], and write total = total + x"),
    ],
)
def test_what_does_not_fit_is_refused(fields, message):
    with pytest.raises(SchemaError) as caught:
        analyse_schema({"schema_version": 1, "package": "mine", "ops": {"scan": SCAN | fields}})
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("absent", "message"), [({"row"}, 'its axis in "row"'), ({"row", "axes"}, 'needs "axes"')]
)
def test_a_reduction_needs_a_row(absent, message):
    op = {field: value for field, value in SCAN.items() if field not in absent}
    with pytest.raises(SchemaError, match=message):
        analyse_schema({"schema_version": 1, "package": "mine", "ops": {"scan": op}})


def test_the_new_words_stay_free_in_other_ops():
    op = {"inputs": ["state", "time"], "params": {"reverse": 1}, "formula": "state * time * reverse"}
    assert "f" in analyse_schema({"schema_version": 1, "package": "mine", "ops": {"f": op}}).ops
