import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the caps on memory and time need Linux")
def test_generated_bad_inputs_get_an_answer_or_an_error():
    from tests.fuzz.__main__ import run

    assert run(range(1500)) == {}
