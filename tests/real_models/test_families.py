"""Five of the families that `make families` walks."""

import pytest

from tests.real_models.families import FAMILIES
from tests.real_models.walk import PAGE, STEPS, TABLE, Walk, as_table, recorded


@pytest.mark.parametrize("name", ["mixtral", "mamba", "marian", "vit", "ast"])
def test_a_family_equals_transformers_in_each_step(name, tmp_path):
    walk = Walk(name, tmp_path)
    for step in STEPS.values():
        step(walk)


def test_the_docs_list_each_family():
    table = TABLE.search(PAGE.read_text())[0]
    assert recorded().keys() == FAMILIES.keys()
    assert as_table(recorded()) in table
    assert "FAILS" not in table
