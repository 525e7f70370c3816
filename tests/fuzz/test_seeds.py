"""CI runs no fuzzer, so this notices when a fuzzer's sources have moved."""

import pytest

from .seeds import TARGETS, dictionary


@pytest.mark.parametrize("name", TARGETS)
def test_a_fuzzers_sources_give_it_a_dictionary(name: str) -> None:
    assert dictionary(TARGETS[name][1])
