import pytest

import opkiln as ok


@pytest.fixture
def threads():
    before = ok.get_num_threads()
    yield ok.set_num_threads
    ok.set_num_threads(before)
