"""`pallas_kernels` behind the signatures of `mkd.backends.xla`. Light elementwise operations stay in XLA."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from mkd.backends import xla
from mkd.backends.backend import Backend, Fused, Traits
from mkd.backends.deferred import StackedVector, Sum
from mkd.backends.pallas import attention, expanded, matrices, recurrent
from mkd.backends.pallas.declining import launch
from mkd.config import Experts, HyperConnections
from mkd.errors import OptionError, warn_once
from mkd.formats.pages import ATTENTION_OPTIONS
from mkd.formats.weights import BF16
from pallas_kernels import Unsupported, cards, norm, routing
from pallas_kernels.sinkhorn import sinkhorn as sinkhorn_kernel

_TRAITS = Traits(
    wide_format=BF16.name,
    fewest_rows=2,  # XLA fuses less around a single row
    reads_stacked_vectors=True,
    needs_self_check=True,
)


def require(devices: Sequence[Any], *, interpret: bool) -> None:
    kind = devices[0].device_kind
    if not interpret:
        if not cards.runs_kernels(devices[0]):
            raise OptionError(
                f"the Pallas kernels need an Ampere GPU or a later one, and the device is {kind}"
            )
        if cards.Card.of(devices[0]).capability != cards.default().capability:
            raise OptionError(
                f"JAX compiles kernels for its default device, and the {kind} is of another kind; "
                "show it GPUs of one kind, with CUDA_VISIBLE_DEVICES"
            )
    elif devices[0].platform != "cpu":
        raise OptionError(f"the interpret backend runs on CPUs, and the device is {kind}")
    elif len(devices) > 1:
        raise OptionError("the interpret backend runs on one device, as JAX's interpreter does")


def add_norm(
    residual: Array | None, update: Sum, scale: float, gain: StackedVector, eps: float, *, interpret: bool
) -> tuple[Array, Array]:
    parts, columns = update
    if not norm.suits(parts.shape[1], columns.start, len(columns), parts.shape[2]):
        return xla.add_norm(residual, update, scale, gain, eps)
    return norm.add_norm(
        residual, parts, gain, first_column=columns.start, scale=scale, eps=eps, interpret=interpret
    )


def route(
    logits: Array, bias: StackedVector | None, shape: Experts, first: Array, count: int, *, interpret: bool
) -> tuple[Array, Array]:
    how = routing.Routing(
        shape.top_k, shape.normalise, shape.scale, shape.groups, shape.top_groups, shape.group_leaders
    )
    try:
        return routing.route(logits, bias, how, first, count, interpret=interpret)
    except Unsupported as error:
        warn_once(f"routing in plain JAX, which is slower, because {error}")
        return xla.route(logits, bias, shape, first, count)


def sinkhorn(logits: Array, shape: HyperConnections, *, interpret: bool) -> Array:
    return launch(sinkhorn_kernel, logits, iterations=shape.iterations, eps=shape.eps, interpret=interpret)


def _backend(name: str, interpret: bool) -> Backend:
    def bound(operation: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(operation, interpret=interpret)

    return dataclasses.replace(
        xla.BACKEND,
        name=name,
        matmul=bound(matrices.matmul),
        experts=bound(matrices.experts),
        fused=Fused(bound(matrices.matmul_in_parts), bound(matrices.joined_experts)),
        add_norm=bound(add_norm),
        route=bound(route),
        write=bound(attention.write),
        select=bound(attention.select),
        attend=bound(attention.attend),
        attend_expanded=bound(expanded.attend_expanded),
        delta_rule=bound(recurrent.delta_rule),
        sinkhorn=bound(sinkhorn),
        attention_options=ATTENTION_OPTIONS - {"spans"},
        fastest_activations=matrices.fastest_activations,
        page_layout=attention.page_layout,
        arrange=matrices.arrange,
        traits=_TRAITS,
        require=bound(require),
    )


BACKENDS = {"pallas": _backend("pallas", interpret=False), "interpret": _backend("interpret", interpret=True)}
