"""An optimiser's step in a CUDA graph trains rightly, or is refused."""

import numpy as np
import pytest

import opkiln as ok
from devices import host


@pytest.mark.parametrize("kind", [ok.optim.Adam, ok.optim.AdamW])
def test_an_update_that_reads_the_step_number_is_refused_before_anything_changes(cuda, kind):
    param, grad = cuda.put([0.0, 0.0]), cuda.put([1.0, -1.0])
    optimizer = kind([param], lr=0.5, weight_decay=0)
    with cuda.xp.cuda.Stream() as stream:
        stream.begin_capture()
        try:
            with pytest.raises(RuntimeError, match=f"{kind.__name__}: a step cannot be captured"):
                optimizer.step([grad])
        finally:
            stream.end_capture()
        assert optimizer.state_dict()["step.0"] == 0
        optimizer.step([grad])
        np.testing.assert_allclose(host(param), [-0.5, 0.5], rtol=1e-6)


def test_an_update_that_does_not_read_it_is_replayed(cuda):
    param, grad = cuda.put([0.0]), cuda.put([1.0])
    optimizer = ok.optim.SGD([param], lr=1, momentum=0.5)
    with cuda.xp.cuda.Stream() as stream:
        optimizer.step([grad])  # compiles
        stream.begin_capture()
        optimizer.step([grad])
        graph = stream.end_capture()
        graph.launch(stream)
        graph.launch(stream)
        assert host(param).tolist() == [-1 - 1.5 - 1.75]
