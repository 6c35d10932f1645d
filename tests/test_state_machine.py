import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from tests.churn import ALL_KINDS, GROUPS, MOST_TOKENS, PROMPTS, Churn, fallible_drafter, soak
from tests.drafting import make_drafts_free
from tests.models import with_drafter

some_request = st.integers(0, 7)


class SharedCache(RuleBasedStateMachine):
    churn = None

    @initialize(on_fault=st.sampled_from(["abort", "replay"]), chunk=st.sampled_from([5, 32]))
    def start(self, on_fault, chunk):
        self.churn = Churn(on_fault=on_fault, prefill_chunk=chunk)

    @rule(
        prompt=st.integers(0, len(PROMPTS) - 1),
        setting=st.integers(0, 1),
        tokens=st.integers(1, MOST_TOKENS),
        group=st.sampled_from(GROUPS),
    )
    def submit(self, prompt, setting, tokens, group):
        self.churn.submit(prompt, setting, tokens, group)

    @rule(times=st.integers(1, 4))
    def step(self, times):
        for _ in range(times):
            self.churn.step()

    @precondition(lambda self: self.churn.live)
    @rule(index=some_request)
    def cancel(self, index):
        self.churn.cancel(index)

    @precondition(lambda self: self.churn.live)
    @rule(index=some_request, kind=st.sampled_from(ALL_KINDS))
    def inject(self, index, kind):
        self.churn.inject(index, kind)

    def teardown(self):
        if self.churn:
            self.churn.drain()


TestSharedCache = pytest.mark.slow(SharedCache.TestCase)
TestSharedCache.settings = settings(
    max_examples=20,
    stateful_step_count=60,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


@pytest.mark.slow
def test_a_short_soak_meets_every_way_of_ending():
    tally = soak("replay", faults=150, reallocations=1000, seed=0)
    assert all(
        tally[name] > 0
        for name in ("length", "aborted", "cancelled", "preemptions", "prefix_hit_tokens", "overlapped")
    )


@pytest.mark.parametrize(
    "drafter",
    [
        pytest.param("a function", marks=pytest.mark.slow),
        pytest.param("mtp_glm4_moe", marks=pytest.mark.slowest),
    ],
)
def test_a_short_soak_with_drafts(drafter, tmp_path, monkeypatch):
    make_drafts_free(monkeypatch)
    is_mtp = drafter.startswith("mtp")
    model, draft = (
        with_drafter(drafter, tmp_path) if is_mtp else ("granitemoe", fallible_drafter("granitemoe"))
    )
    tally = soak("replay", faults=100, reallocations=600, seed=0, model=model, draft=draft)
    assert 100 < tally["accepted_tokens"] < tally["drafted_tokens"] and tally["preemptions"]
