"""Why a task of the harness's could not be built."""

from types import SimpleNamespace

import pytest

import mkd


@pytest.mark.slow
@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (ModuleNotFoundError("No module named 'wonderwords'"), "needs a package .*'wonderwords'"),
        (AssertionError("no tokenizer"), "from the harness's own code.*no tokenizer"),
    ],
)
def test_a_task_that_makes_its_own_items_does_not_blame_the_hub(monkeypatch, failure, message):
    pytest.importorskip("lm_eval")
    from mkd.evaluate.task_data import load_tasks

    def load(*_):
        raise failure

    entry = SimpleNamespace(kind=SimpleNamespace(name="TASK"), cfg={"custom_dataset": "niah_single_1"})
    manager = SimpleNamespace(task_index={"niah_single_1": entry}, load=load)
    monkeypatch.setattr("mkd.evaluate.task_data._manager", lambda: manager)
    with pytest.raises(mkd.OptionError, match=message) as raised:
        load_tasks(["niah_single_1"], None, None)
    assert "hub" not in str(raised.value)
