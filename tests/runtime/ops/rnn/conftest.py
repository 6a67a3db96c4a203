import pytest

import jitgen


@pytest.fixture
def two_threads():
    before = jitgen.get_num_threads()
    jitgen.set_num_threads(2)
    yield
    jitgen.set_num_threads(before)
