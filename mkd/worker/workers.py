"""The scheduler's device: a worker for each phase, and the handoff between them."""

import jax
import numpy as np

from mkd.backends.native.arena import Packed
from mkd.base import jax_settings
from mkd.config import Phase
from mkd.model.weights import Weights
from mkd.scheduler.plans import HandoffPlan, Outcomes, Pending, Plan, Sizes
from mkd.worker import batch
from mkd.worker.meter import Meter
from mkd.worker.worker import Worker, read_fault

_HANDOFF_BUCKETS = (1, 4, 16)  # pages


class Workers:
    @jax_settings.standalone
    def __init__(
        self, prefill: Weights, decode: Weights, packed: Packed, sizes: Sizes, integrity: str
    ) -> None:
        self.meter = Meter()
        # Prefill is too long a step for the cost of passing its arrays to matter.
        self.prefill = Worker(prefill, prefill, sizes, integrity, self.meter)
        self.decode = Worker(decode, packed, sizes, integrity, self.meter)

    def reset(self) -> None:
        self.prefill.reset()
        self.decode.reset()

    @jax_settings.running
    def launch(self, plan: Plan) -> Pending:
        phase: Phase = "prefill"
        if isinstance(plan, HandoffPlan):
            pending = self.meter.timed(phase, lambda: self._hand_off(plan))
        elif plan.phase == "prefill":
            pending = self.meter.timed(phase, lambda: self.prefill.launch(plan.rows))
        else:
            phase = "decode"
            self.meter.decode_tokens += len(plan.rows)
            pending = self.meter.timed(phase, lambda: self.decode.launch(plan.rows))
        return lambda: self._finish(phase, pending)

    @jax_settings.standalone
    def warm_up(self) -> None:
        def every_shape() -> None:
            self.prefill.warm_up()
            self.decode.warm_up()
            for pages in _HANDOFF_BUCKETS:
                handoff, _, _ = self.prefill.export_pages(None, range(pages), self.decode.weights)
                self.decode.import_pages(handoff, [])
            jax.block_until_ready([self.prefill.cache, self.decode.cache])

        self.meter.timed(None, every_shape)

    @jax_settings.reading
    def decode_stamps(self) -> np.ndarray:
        return np.asarray(self.decode.cache.stamps).copy()  # a view would block donation

    @jax_settings.reading
    def _finish(self, phase: Phase, pending: Pending) -> Outcomes:
        return self.meter.timed(phase, pending)

    @jax_settings.standalone
    def _hand_off(self, plan: HandoffPlan) -> Pending:
        """A row that fails its export gives only padding, so no import need wait for that verdict."""
        checks, saturated = [], []
        for offset in range(0, len(plan.leases), _HANDOFF_BUCKETS[-1]):
            leases, first = plan.leases[offset : offset + _HANDOFF_BUCKETS[-1]], plan.first_entry + offset
            entries = range(first, first + batch.bucket_for(len(leases), _HANDOFF_BUCKETS))
            handoff, faults, count = self.prefill.export_pages(plan.source, entries, self.decode.weights)
            checks += [("export", faults), ("import", self.decode.import_pages(handoff, leases))]
            saturated.append(count)

        def outcomes() -> Outcomes:
            self.meter.saturated_values += sum(int(np.asarray(count)) for count in saturated)
            found = (read_fault(faults, 0, plan.source.request_id, stage) for stage, faults in checks)
            return [fault for fault in found if fault]

        return outcomes
