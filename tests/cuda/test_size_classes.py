"""Calls that differ only in their number of rows share one plan."""

import numpy as np
import pytest
from cuda_checks import SMALL_GPU, assert_close, normal

import opkiln as ok


def norm(put, rows, width):
    x, weight = put(normal(*rows, width)), put(normal(width))
    return ok.layer_norm(x, weight, weight), *ok.layer_norm_backward(x, weight, weight, ok.relu(x))


def loss(put, rows, width):
    logits, target = put(normal(*rows, width)), np.arange(np.prod(rows)).reshape(rows) % width
    target = put(np.where(target % 5 == 1, -100, target))
    return ok.cross_entropy(logits, target), ok.cross_entropy_backward(logits, target, 1.0)


def mean_of_elements(put, rows, width):
    x, y = put(normal(*rows, width)), put(normal(*rows, width, seed=1))
    return ok.mse_loss(x, y), *ok.mse_loss_backward(x, y, 1.0)


def broadcasts(put, rows, width):
    x = put(normal(*rows, width) ** 2)
    others = (put(normal(*shape)) for shape in ((width,), (*rows, 1), ()))
    return [gradient for other in others for gradient in ok.mul_backward(x, other, x)]


def draws(put, rows, width):
    return [ok.dropout(put(normal(*rows, width)), seed=1)]


CASES = [norm, loss, mean_of_elements, broadcasts, draws]
SIZES = [([(17,), (31,), (3, 7)], 64), ([(2, 300), (1, 513)], 12), ([(33,), (50,)], 259), ([(19,)], 5121)]
MORE = [([(n,), (n + 9,)], w) for n in (17, 130, 260) for w in (1, 7, 768, 1027, 4100)] + [([(17,)], 40001)]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("leads", "width"), [*SIZES, *(pytest.param(*size, marks=pytest.mark.slow) for size in MORE)], ids=str
)
def test_a_resized_plan_gives_what_the_cpu_gives(cupy, planning, case, leads, width):
    planning.hardware = SMALL_GPU if width > 1000 else {}
    for rows in leads:
        for got, expected in zip(case(cupy.asarray, rows, width), case(np.asarray, rows, width), strict=True):
            assert_close(got, expected, ulps=8)


@pytest.mark.parametrize("case", CASES)
def test_a_new_number_of_rows_is_not_planned_again(cupy, planning, case):
    case(cupy.asarray, (33,), 64)
    planned = len(planning.steps)
    case(cupy.asarray, (64,), 64)
    case(cupy.asarray, (47,), 64)
    assert len(planning.steps) == planned > 0


def test_a_result_does_not_depend_on_the_calls_before_it(cupy, forget_plans):
    def after(rows):
        forget_plans()
        norm(cupy.asarray, rows, 64)
        return [array.get().tobytes() for array in norm(cupy.asarray, (100,), 64)]

    assert after((65,)) == after((128,)) == after((100,))


def test_a_call_in_a_known_class_is_still_checked(cupy):
    x, weight = cupy.asarray(normal(40, 8)), cupy.asarray(normal(8))
    ok.layer_norm_backward(x, weight, weight, x)
    with pytest.raises(ValueError, match=r"grad must have shape \(39, 8\)"):
        ok.layer_norm_backward(x[:39], weight, weight, x)
