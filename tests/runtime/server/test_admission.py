"""How long an engine asks for room for each of its two versions, on a clock that the test moves."""

import pytest

from inferd.runtime.config.settings import EngineConfig
from inferd.runtime.server import admission
from inferd.runtime.server.admission import PATIENCE, SECOND_PATIENCE, Admission
from inferd.runtime.server.engine_life import RETRY_PARKED_AFTER

CONFIG = EngineConfig(plugin="model")
UPDATE, LAST_GOOD = 200 * 10**6, 10**6  # the sizes of their models


class Budget:
    """Makes every request wait."""

    def __init__(self):
        self.now = 100.0
        self.admission = Admission(self, "app", lambda: None)

    def ask_for_room(self, engine, config, size, then, patience, insists):
        self.then, self.patience = then, patience
        return False

    def answer(self, model_size, after, refusal="no room"):
        assert not self.admission.is_granted(CONFIG, model_size, is_candidate=False)
        self.now += after
        self.then(refusal)


@pytest.fixture
def budget(monkeypatch):
    budget = Budget()
    monkeypatch.setattr(admission, "monotonic", lambda: budget.now)
    return budget


@pytest.mark.parametrize(
    ("waited", "left"), [(0.5, PATIENCE - 0.5), (PATIENCE + 1, SECOND_PATIENCE)]
)
def test_the_last_good_version_gets_the_rest_of_the_wait(budget, waited, left):
    budget.answer(UPDATE, after=waited)
    assert budget.admission.turn_to(CONFIG, LAST_GOOD)
    budget.answer(LAST_GOOD, after=left)
    assert budget.patience == pytest.approx(left)
    budget.admission.turn_back()
    budget.answer(UPDATE, after=waited)
    assert budget.patience == PATIENCE


def test_a_wait_that_outlasts_a_broken_versions_rest_ends_in_a_refusal(budget):
    budget.answer(UPDATE, after=RETRY_PARKED_AFTER + 1)
    assert budget.admission.turn_to(CONFIG, LAST_GOOD)
    budget.answer(LAST_GOOD, after=0, refusal=None)
    budget.admission.rule_out()
    budget.admission.turn_back()
    budget.answer(UPDATE, after=RETRY_PARKED_AFTER + 1)
    assert not budget.admission.turn_to(CONFIG, LAST_GOOD)
    budget.answer(UPDATE, after=0)  # for the next session, which comes after the rest
    assert budget.admission.turn_to(CONFIG, LAST_GOOD)
