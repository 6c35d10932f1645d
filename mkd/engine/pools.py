"""Joining an engine's parts: its workers, its scheduler, and its way to any prefill processes."""

from typing import NamedTuple

from mkd.base.http_call import key_from_environment
from mkd.engine.model import Model
from mkd.engine.options import Options
from mkd.errors import OptionError
from mkd.remote.client import PrefillClient
from mkd.remote.transfer import Transfer
from mkd.scheduler.plans import Sizes
from mkd.scheduler.scheduler import Scheduler
from mkd.worker.workers import Workers


class Pools(NamedTuple):
    workers: Workers
    scheduler: Scheduler
    client: PrefillClient | None


def open_pools(model: Model, options: Options, sizes: Sizes) -> Pools:
    mesh = model.decode_weights.setup.mesh
    if options.role != "both" and mesh.is_multi_process:
        raise OptionError(
            "a prefill or decode process must have its mesh to itself, and this one spans several"
        )
    workers = Workers(
        model.prefill_weights, model.decode_weights, model.packed_decode_weights(), sizes, options.integrity
    )
    client = None
    if options.prefill_urls:
        client = PrefillClient(
            options.prefill_urls,
            model.terms(sizes.page_size, options.integrity),
            Transfer(options.transfer_host, mesh.devices.flat[0]),
            workers.decode.payload_shape,
            options.prefill_api_key or key_from_environment(),
            options.prefill_timeout,
        )
    scheduler = Scheduler(
        workers,
        sizes,
        prefix_cache=options.prefix_cache,
        replay_faults=options.on_fault == "replay",
        check_receipts=options.integrity == "full",
        overlap=options.overlap,
        prefill_is_apart=workers.are_apart,
        fetch=client.fetch if client else None,
    )
    return Pools(workers, scheduler, client)
