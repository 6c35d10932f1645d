"""The scheduler's device: a worker for each phase that runs here, and the handoff between them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from mkd.backends.deferred import Packed
from mkd.base import jax_settings
from mkd.cache import payload
from mkd.cache.payload import Exported, Part
from mkd.cache.table import read_fault
from mkd.model.weights import Weights
from mkd.scheduler.sizes import Sizes
from mkd.scheduler.work import Import, InFlight, Outcomes, Row, RowSteering, Step, Work
from mkd.worker import compiled
from mkd.worker.device_cache import DeviceCache
from mkd.worker.meter import Meter, Timing
from mkd.worker.worker import Worker


class Workers:
    """Both pools, behind the scheduler's `Device`."""

    @jax_settings.standalone
    def __init__(
        self,
        prefill: Weights,
        decode: Weights,
        packed: Packed,
        sizes: Sizes,
        integrity: str,
        drafter: Sequence[Weights] = (),
    ) -> None:
        """A phase whose pool has no pages runs in another process. A `drafter` has weights for each phase."""
        self.are_apart = set(prefill.setup.mesh.devices.flat).isdisjoint(decode.setup.mesh.devices.flat)
        self.meter, self._sizes = Meter(self.are_apart), sizes
        # Prefill is too long a step for the cost of passing its arrays to matter.
        self.prefill = Worker(prefill, prefill, sizes, integrity, self.meter, *drafter[:1])
        self.decode = Worker(decode, packed, sizes, integrity, self.meter, *drafter[1:])

    def reset(self) -> None:
        self.prefill.reset()
        self.decode.reset()
        self.meter.forget_timings()

    @jax_settings.running
    def launch(self, work: Work) -> InFlight[Work]:
        if isinstance(work, Step):
            return self._launch_step(work)
        began = self.meter.now()
        result, read = self.meter.noting_compilations(lambda: self._hand_off(work))
        return self._in_flight(work, self.meter.start_timing("prefill", "decode", began, result), read)

    @jax_settings.standalone
    def export(self, source: Row, first_entries: Sequence[int]) -> list[tuple[jax.Array, jax.Array]]:
        """Each part as a payload on one device, with its checksum."""
        end, groups = self._sizes.pages_for(source.start), self._sizes.decode_groups
        entries = [group.held(range(first, end)) for group, first in zip(groups, first_entries, strict=True)]
        parts = payload.parts_of(entries)
        return self.meter.noting_compilations(lambda: [self._payload(source, part) for part in parts])

    @jax_settings.standalone
    def warm_up(self) -> None:
        self.meter.noting_compilations(self._run_every_shape)

    @jax_settings.reading
    def decode_stamps(self, before_last_step: bool) -> list[np.ndarray]:
        decode = self.decode
        by_cache = (
            decode.stamps_before_last_step if before_last_step else [one.stamps for one in decode.caches]
        )
        return list(map(np.asarray, itertools.chain(*by_cache)))

    def payload_shape(self, part: Part) -> jax.ShapeDtypeStruct:
        return self.decode.cache_of(part.group).payload_shape(part)

    def _launch_step(self, step: Step) -> InFlight[Step]:
        meter, worker = self.meter, self.prefill if step.phase == "prefill" else self.decode
        began = meter.now()
        launched = meter.noting_compilations(lambda: worker.launch(step))
        timing = meter.start_timing(step.phase, step.phase, began, launched.output.results)

        @jax_settings.running
        def steer(steerings: Sequence[RowSteering | None]) -> None:
            meter.noting_compilations(lambda: worker.finish(launched, steerings))
            timing.result = launched.output.results

        return self._in_flight(step, timing, lambda: worker.outcomes(launched))._replace(steer=steer)

    def _in_flight(self, work: Work, timing: Timing, read: Callable[[], Outcomes]) -> InFlight[Work]:
        @jax_settings.reading
        def wait() -> Outcomes:
            self.meter.wait_for(timing)
            return read()

        return InFlight(work, wait, lambda: timing.result.is_ready())  # type: ignore[attr-defined]

    def _run_every_shape(self) -> None:
        """Of the phases that run here."""
        prefill, decode = self.prefill, self.decode
        pools = {prefill: self._sizes.prefill_pages, decode: self._sizes.decode_pages}
        workers = [worker for worker, pages in pools.items() if pages]
        for worker in workers:
            worker.warm_up()
        groups = self._sizes.decode_groups
        for group, pages in itertools.product(range(len(groups)), payload.PART_PAGES):
            if groups[group].is_recurrent and pages > 1:
                continue
            part, destination = Part(group, range(pages)), decode.cache_of(group)
            if decode not in workers:
                self._payload(None, part)
            elif prefill in workers:
                destination.import_pages(self._export(None, part)[0], group, [])
            else:
                payload.checksum(blank := destination.blank_payload(part))
                destination.import_pages(destination.deserialise(blank, part)[0], group, [])
        jax.block_until_ready([held.cache for worker in workers for held in worker.caches])

    def _ends_of(self, part: Part) -> tuple[DeviceCache, DeviceCache]:
        """The caches between which it moves: the model's, or its drafter's."""
        destination = self.decode.cache_of(part.group)
        return self.prefill.caches[self.decode.caches.index(destination)], destination

    def _export(self, source: Row | None, part: Part) -> Exported:
        origin, destination = self._ends_of(part)
        self.prefill.count_checks([source] if source else [], [origin.group_filling(part.group, destination)])
        return origin.export_pages(source, part, destination)

    def _payload(self, source: Row | None, part: Part) -> tuple[jax.Array, jax.Array]:
        origin, _ = self._ends_of(part)
        serialise = compiled.serialiser(origin.weights.setup.mesh)
        serialised = serialise(self._export(source, part)).addressable_data(0)
        return serialised, payload.checksum(serialised)

    @jax_settings.standalone
    def _hand_off(self, work: Import) -> tuple[jax.Array, Callable[[], Outcomes]]:
        """A row that fails its export gives only padding, so no import need wait for that verdict."""
        checks, counts = [], []
        entries = [range(min(leases), max(leases) + 1) if leases else range(0) for leases in work.leases]
        for index, part in enumerate(payload.parts_of(entries)):
            destination = self.decode.cache_of(part.group)
            if isinstance(work.source, Row):
                handoff, faults, count = self._export(work.source, part)
            else:
                payloads: Sequence[Any] = work.source
                handoff, faults, count = destination.deserialise(payloads[index], part)
            by_entry = work.leases[part.group]
            leases = [by_entry[entry] for entry in part.entries if entry in by_entry]
            checks += [("export", faults), ("import", destination.import_pages(handoff, part.group, leases))]
            counts.append(count)

        def outcomes() -> Outcomes:
            for saturated, underflowed, watched in (np.asarray(count).tolist() for count in counts):
                self.meter.saturated_values += saturated
                self.meter.underflowed_values += underflowed
                self.meter.values_watched_for_underflow += watched
            found = (read_fault(faults, 0, work.request_id, stage) for stage, faults in checks)
            return [fault for fault in found if fault]

        return self.decode.caches[-1].stamps[0], outcomes
