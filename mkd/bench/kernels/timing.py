"""Wall-clock timing of operations that are shorter than one dispatch and smaller than the L2 cache."""

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from mkd.base.arithmetic import ceil_div

_ROTATED_BYTES = 200 << 20  # four times the L2 of an H100
_SAMPLES, _SAMPLE_SECONDS = 5, 0.05


@dataclass(frozen=True)
class Timer:
    """In a rehearsal it runs everything once, and its times mean nothing."""

    rehearse: bool

    def seconds(self, launch: Callable[[], Any], wait: Callable[[Any], Any] = jax.block_until_ready) -> float:
        """The median time of `launch`, with many in flight so that the device never waits for Python."""

        def sample(launches: int) -> float:
            start = time.perf_counter()
            for _ in range(launches):
                last = launch()
            wait(last)
            return (time.perf_counter() - start) / launches

        first = sample(1)  # loads the code
        if self.rehearse:
            return first
        launches = min(max(round(_SAMPLE_SECONDS / sample(1)), 2), 100)
        return statistics.median(sample(launches) for _ in range(_SAMPLES))

    def rotation(self, bytes_read: int) -> tuple[int, int]:
        """Dispatches, and calls in each, over enough buffers that each leaves the L2 between uses."""
        if self.rehearse:
            return 1, 1
        calls = 16 if bytes_read < 32 << 20 else 4
        return ceil_div(_ROTATED_BYTES, calls * bytes_read), calls

    def rotated(self, function: Callable[..., Any], operands: tuple[Any, ...], bytes_read: int) -> float:
        return self.compile_rotated(function, operands, bytes_read)()

    def compile_rotated(
        self, function: Callable[..., Any], operands: tuple[Any, ...], bytes_read: int
    ) -> Callable[[], float]:
        """Compiles now. What it returns takes the time, and needs the device to itself."""
        dispatches, calls = self.rotation(bytes_read)
        run = jax.jit(functools.partial(in_turn, function)).lower([operands] * calls).compile()

        def seconds() -> float:
            copies = [[jax.tree.map(jnp.copy, operands) for _ in range(calls)] for _ in range(dispatches)]
            return self.seconds(lambda: [run(batch) for batch in copies]) / (dispatches * calls)

        return seconds

    def compile_in_place(
        self, function: Callable[..., Any], operands: tuple[Any, ...], bytes_read: int
    ) -> Callable[[], float]:
        """The same, for a function that returns a result and its first operand, which is donated to it."""
        dispatches, calls = self.rotation(bytes_read)
        first, others = operands[0], operands[1:]

        def in_place(firsts: list[Any], batch: list[tuple[Any, ...]]) -> list[Any]:
            return in_turn(function, [(one, *rest) for one, rest in zip(firsts, batch, strict=True)])

        run = jax.jit(in_place, donate_argnums=0).lower([first] * calls, [others] * calls).compile()

        def seconds() -> float:
            held = [[jnp.copy(first) for _ in range(calls)] for _ in range(dispatches)]
            copies = [[jax.tree.map(jnp.copy, others) for _ in range(calls)] for _ in range(dispatches)]

            def launch() -> list[Any]:
                for index, batch in enumerate(copies):
                    held[index] = [updated for _, updated in run(held[index], batch)]
                return held

            return self.seconds(launch) / (dispatches * calls)

        return seconds


def in_turn(function: Callable[..., Any], batch: list[tuple[Any, ...]]) -> list[Any]:
    """Each call's first operand waits for the last result, as one layer waits for another."""
    results: list[Any] = []
    for first, *others in batch:
        first, results[-1:] = jax.lax.optimization_barrier((first, results[-1:]))
        results.append(function(first, *others))
    return results
