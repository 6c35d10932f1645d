import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from tests.churn import ALL_KINDS, GROUPS, MOST_TOKENS, PROMPTS, Churn, soak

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


def test_a_short_soak_meets_every_way_of_ending():
    tally = soak("replay", faults=150, reallocations=1000, seed=0)
    assert all(
        tally[name] > 0
        for name in ("length", "aborted", "cancelled", "preemptions", "prefix_hit_tokens", "overlapped")
    )
