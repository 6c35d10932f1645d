"""From the options `host_kv_memory` and `kv_store` to an engine's tiers."""

import hashlib
import json
import warnings
from pathlib import Path
from typing import Any

from mkd.base import jax_settings
from mkd.base.arithmetic import ceil_div
from mkd.base.installation import installation_hash
from mkd.base.validate import format_bytes
from mkd.engine.budget import host_memory
from mkd.engine.describe import describe_phase
from mkd.engine.model import Model
from mkd.engine.options import Options
from mkd.errors import CapacityError, MkdWarning, OptionError
from mkd.model.identity import has_built_in_backends, kv_formats_hash
from mkd.phase.phase_setup import Setup
from mkd.scheduler.sizes import Sizes
from mkd.tiers.folder import Folder
from mkd.tiers.host import HostTier
from mkd.tiers.page import record_size
from mkd.tiers.redis_server import RedisServer
from mkd.tiers.store import Records, Store
from mkd.worker.page_copies import PageCopies
from mkd.worker.workers import Workers

# By default: so much for each accelerator, but no more of the host's than leaves room for other processes.
_HOST_BYTES_EACH, _HOST_FRACTION = 8 << 30, 1 / 8


@jax_settings.standalone
def open_records(options: Options, prefill: Setup) -> Records | None:
    """Before any weight is loaded, so that tiers which cannot be had are refused at once."""
    if options.role == "decode":
        if options.host_kv_memory or options.kv_store:
            message = "host_kv_memory and kv_store do nothing here; give them to the prefill processes"
            warnings.warn(message, MkdWarning, stacklevel=6)
        return None
    if options.host_kv_memory and options.host_kv_memory > (whole := host_memory(prefill)):
        asked = format_bytes(options.host_kv_memory)
        raise CapacityError(f"host_kv_memory is {asked}, and this host has {format_bytes(whole)}")
    if not options.kv_store:
        return None
    if prefill.mesh.is_multi_process:
        raise OptionError(
            "kv_store needs a mesh within one process, since each would find other pages in time"
        )
    if "://" in options.kv_store:
        return RedisServer(options.kv_store, options.kv_store_timeout)
    return Folder(Path(options.kv_store), options.kv_store_size, options.kv_store_timeout)


class Tiers:
    """Whichever of them an engine has, and the access to pages that they and the checksums need."""

    @jax_settings.standalone
    def __init__(
        self,
        model: Model,
        options: Options,
        workers: Workers,
        sizes: Sizes,
        drafter: str,
        records: Records | None,
    ) -> None:
        pages, host_limit = PageCopies(workers, sizes), _host_limit(options, model.prefill_weights.setup)
        self.host: HostTier | None = None
        self.store: Store | None = None
        self._host_tokens = 0
        if host_limit:
            self.host, page_bytes = HostTier(host_limit), sum(pages.page_bytes)
            bytes_a_page = sum(
                ceil_div(size, sizes.snapshot_pages) if group.is_recurrent else size
                for size, group in zip(pages.page_bytes, sizes.prefill_groups, strict=True)
            )
            self._host_tokens = host_limit // bytes_a_page * sizes.page_size
            if host_limit < page_bytes:
                limit, least = format_bytes(host_limit), format_bytes(page_bytes)
                raise OptionError(f"host_kv_memory is {limit}, less than one page of {least}")
        if records:
            if isinstance(records, Folder):
                records.make_room_for(record_size(max(pages.page_bytes)))
            namespace = _namespace(model, options, drafter)
            self.store = Store(records, namespace, pages.page_bytes, options.kv_store_timeout)
        is_checked = options.prefix_cache and options.integrity == "full"
        self.pages = pages if is_checked or self.host or self.store else None

    def warm_up(self) -> None:
        if self.pages:
            self.pages.warm_up(with_copies=bool(self.host or self.store))

    def describe(self) -> dict[str, Any]:
        return {"host_kv_tokens": self._host_tokens, "kv_store": self.store and self.store.records.place}


def _host_limit(options: Options, prefill: Setup) -> int:
    if options.role == "decode" or not options.prefix_cache:
        return 0
    if options.host_kv_memory is not None:
        return options.host_kv_memory
    if prefill.platform == "cpu":  # the pool is in host memory already
        return 0
    return min(_HOST_BYTES_EACH * prefill.mesh.size, int(host_memory(prefill) * _HOST_FRACTION))


def _namespace(model: Model, options: Options, drafter: str) -> bytes:
    """All that decides the bits of a prompt's page, but for its salt and tokens."""
    weights = model.prefill_weights
    if not has_built_in_backends(weights):
        raise OptionError("kv_store needs built-in backends, since it could not tell when yours has changed")
    identity = model.identity
    facts = [
        [identity.checkpoint, identity.prefill_recipe, identity.prefill_formats, identity.prefill_edits],
        [kv_formats_hash(weights.setup), identity.kv_scales],
        identity.decode_recipe if drafter != "none" else "",  # to which a drafter's KV scales are fitted
        describe_phase(weights, options.page_size, "prefill"),  # with the kernels, and the devices that round
        [options.page_size, options.integrity, drafter],
        installation_hash(),
    ]
    return hashlib.sha256(json.dumps(facts).encode()).digest()
