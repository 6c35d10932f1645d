"""The checkpoints of `mkd quantize` and `Model.save`: both phases' weights in Orbax, under a manifest.

Arrays are whole and in the plain layout, so one checkpoint serves any backend and any mesh. Orbax takes
static fields from its caller, not from its files, so the manifest holds them and a checksum per array.
"""

import copy
import dataclasses
import json
import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import tensorstore

from mkd.base import threads
from mkd.cache.scales import KvScales
from mkd.checkpoint.files import read_json, write_files
from mkd.checkpoint.source import Source, convert, derived_scales
from mkd.checkpoint.staging import as_os_error, require_room
from mkd.config import ModelConfig, Phase, Precision
from mkd.errors import CheckpointError, OptionError, first_line
from mkd.formats import Matrix, WeightFormat
from mkd.formats.weights import BuiltIn, Float, FourBit, is_variant, with_block
from mkd.model.inventory import Tensor, inventory
from mkd.model.kv_ranges import decides_ranges

MANIFEST = "mkd-manifest.json"
FORMAT_VERSION = 3  # each only adds to the last; docs/models.md says what
_PHASES: tuple[Phase, Phase] = ("prefill", "decode")
PART_BYTES = 64 << 20  # tensors are written and read in parts of about this size, which bounds memory
_BYTES_AHEAD = 4 << 30  # about the most that is read before it is asked for, unless one part is larger
_BOOKKEEPING_BYTES = 16 << 10  # more than Orbax adds for each array

Arrays = dict[str, np.ndarray]
Part = dict[str, tuple[np.ndarray, dict[str, Any]]]  # each array with its description
# Of a tensor: one for each format, or one for each phase. A reader that knows only lists refuses the latter.
Records = list[dict[str, Any]] | dict[Phase, dict[str, Any]]


class Phases(NamedTuple):
    """What a model that was edited has, and a published checkpoint does not."""

    prefill: Source  # whose values may differ from decode's
    kv_scales: Sequence[KvScales]  # prefill's and decode's, as they were fitted


def is_store(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def write_store(
    source: Source,
    metadata: Mapping[str, bytes],
    precisions: Sequence[Precision],
    folder: Path,
    track: Callable[[Sequence[Tensor]], Iterable[Tensor]] = iter,
    calibration: dict[str, Any] | None = None,
    phases: Phases | None = None,
) -> None:
    """With `phases`, `source` is decode's alone."""
    folder.mkdir(exist_ok=True)
    write_files(metadata, folder)
    # First, since reading them is what calibrates.
    tensors = _write_parts(source, phases.prefill if phases else None, precisions, folder, track)
    manifest = {
        "format_version": FORMAT_VERSION,
        "prefill": precisions[0].to_dict(),
        "decode": precisions[1].to_dict(),
        "kv_scales": source.kv_scales,
        "has_key_balance": source.config.has_key_balance,
        "calibration": calibration,
        "tensors": tensors,
    }
    if phases:
        manifest["fitted_kv_scales"] = dict(zip(_PHASES, phases.kv_scales, strict=True))
    (folder / MANIFEST).write_text(json.dumps(manifest, default=float))  # a scale may be NumPy's


def _write_parts(
    source: Source,
    prefill: Source | None,
    precisions: Sequence[Precision],
    folder: Path,
    track: Callable[[Sequence[Tensor]], Iterable[Tensor]],
) -> dict[str, Records]:
    tensors: dict[str, Records] = {}
    pending: Arrays = {}
    part = 0
    for tensor in track(inventory(source.config)):
        if sum(array.nbytes for array in pending.values()) >= PART_BYTES:
            _save(_part_path(folder, part), pending)
            pending = {}
            part += 1
        matrices, is_by_phase = _copies(tensor, source, prefill, precisions)
        records = []
        for number, matrix in enumerate(matrices):
            arrays = {}
            for field, array in matrix.arrays.items():
                key = f"{tensor.path}.{number}.{field}".replace(".", "-")
                pending[key] = np.ascontiguousarray(array)
                arrays[field] = {"key": key, **_describe(pending[key])}
            records.append({"format": matrix.format, "block": matrix.block, "part": part, "arrays": arrays})
        tensors[tensor.path] = dict(zip(_PHASES, records, strict=True)) if is_by_phase else records
    _save(_part_path(folder, part), pending)
    return tensors


def _copies(
    tensor: Tensor, source: Source, prefill: Source | None, precisions: Sequence[Precision]
) -> tuple[list[Matrix], bool]:
    """What is stored of a tensor, and whether that is two copies whose formats do not tell whose each is."""

    def read(one: Source, formats: list[WeightFormat]) -> list[Matrix]:
        pairs = zip(one.read(tensor, formats), formats, strict=True)
        return [jax.device_get(convert(tensor, stored, format)) for stored, format in pairs]

    if prefill is None:
        wanted = dict.fromkeys(tensor.format(source.config, precision) for precision in precisions)
        return read(source, list(wanted)), False
    asked = tensor.format(prefill.config, precisions[0]), tensor.format(source.config, precisions[1])
    (first,), (second,) = read(prefill, [asked[0]]), read(source, [asked[1]])
    if _are_equal(first, second):
        return [first], False
    return [first, second], asked[0] == asked[1] or asked != (first.weight_format, second.weight_format)


def _are_equal(first: Matrix, second: Matrix) -> bool:
    return first.weight_format == second.weight_format and all(
        array.dtype == second.arrays[name].dtype
        and np.array_equal(_bytes(array), _bytes(second.arrays[name]))
        for name, array in first.arrays.items()
    )


class StoredSource:
    """The tensors of a checkpoint that `mkd quantize` wrote, each checked against the manifest."""

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self._folder = folder.absolute()
        manifest = read_json(folder / MANIFEST)
        if (version := manifest.get("format_version")) not in range(1, FORMAT_VERSION + 1):
            raise CheckpointError(
                f"{folder} has format version {version!r}; this mkd reads 1 to {FORMAT_VERSION}"
            )
        config = dataclasses.replace(config, has_key_balance=bool(manifest.get("has_key_balance")))
        try:
            self.precisions = Precision(**manifest["prefill"]), Precision(**manifest["decode"])
            self.kv_scales = {name: float(scale) for name, scale in manifest["kv_scales"].items()}
            fitted = manifest.get("fitted_kv_scales")
            self._fitted = [_parsed_scales(fitted[phase]) for phase in _PHASES] if fitted else None
            self._records = dict(manifest["tensors"])
            held = {
                (path, self._format(record))
                for path, records in self._records.items()
                for record in (records.values() if isinstance(records, dict) else records)
            }
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise CheckpointError(
                f"{folder / MANIFEST} is damaged ({type(error).__name__}: {error})"
            ) from None
        if disputed := {tensor.path for tensor in inventory(config)} ^ self._records.keys():
            raise CheckpointError(
                f"{folder}'s manifest and config.json disagree about tensor {min(disputed)}"
            )
        variants = frozenset((path, format) for path, format in held if is_variant(format))
        self.config = dataclasses.replace(config, variants=variants)
        self.differing = [one for one in inventory(config) if isinstance(self._records[one.path], dict)]
        self.phase: Phase = "decode"  # whose tensors it gives
        largest = max(math.prod(tensor.shape) for tensor in inventory(config))  # a part has whole tensors
        self._ahead = max(min(threads.usable_cores(), _BYTES_AHEAD // (PART_BYTES + 2 * largest)), 1)
        self._reader = ThreadPoolExecutor(self._ahead)
        self._parts: dict[int, Future[Part]] = {}

    def with_kv_scales(self) -> "StoredSource":
        """Itself, once it has the scales that versions before 3 did not store."""

        def read(tensor: Tensor) -> Matrix:
            return self.read(tensor, [tensor.format(self.config, self.precisions[0])])[0]

        self.kv_scales = derived_scales(self.config, self.kv_scales, read)
        return self

    def phases(self, prefill: Precision) -> Phases | None:
        """If `Model.save` wrote it, for a prefill phase with this precision."""
        if self._fitted is None:
            return None
        source = copy.copy(self)
        source.phase = "prefill"
        takes_its_own = all(
            tensor.format(self.config, prefill) == tensor.format(self.config, self.precisions[0])
            for tensor in filter(decides_ranges, inventory(self.config))
        )
        # Decode's cache was fitted to both phases' weights.
        return Phases(source, self._fitted if takes_its_own else [self._fitted[1]] * 2)

    def fingerprint(self) -> bytes:
        return json.dumps(self._records, sort_keys=True).encode()  # with every array's checksum

    def read(self, tensor: Tensor, formats: Sequence[WeightFormat]) -> Sequence[Matrix]:
        try:
            return [self._matrix(tensor, self._record(tensor, format)) for format in formats]
        except (KeyError, TypeError, IndexError) as error:
            raise CheckpointError(f"{self._folder} is damaged at tensor {tensor.path} ({error!r})") from None

    def _record(self, tensor: Tensor, format: WeightFormat) -> dict[str, Any]:
        records = self._records[tensor.path]
        if isinstance(records, dict):
            records = [records[self.phase]]
        for record in sorted(records, key=lambda record: record["block"]):
            if format.can_adopt(self._format(record)):
                return record
        floats = [record for record in records if isinstance(self._format(record), Float)]
        if tensor.keeps_stored_width(format) and floats:
            return floats[0]
        # Rounding rounded weights again would cost more quality than the asked format does.
        held = " and ".join(
            f"{one} (group {one.group})" if isinstance(one, FourBit) else one.name
            for one in map(self._format, records)
        )
        raise OptionError(
            f"{self._folder} holds {tensor.path} only as {held}; load the original model for others"
        )

    def _format(self, record: dict[str, Any]) -> BuiltIn:
        try:
            return with_block(record["format"], record["block"], record["arrays"])
        except OptionError as error:
            raise CheckpointError(f"{self._folder / MANIFEST} is damaged: {error}") from None

    def _matrix(self, tensor: Tensor, record: dict[str, Any]) -> Matrix:
        arrays: dict[str, Any] = {}
        for field, about in record["arrays"].items():
            arrays[field], found = self._part(record["part"])[about["key"]]
            if about != {"key": about["key"], **found}:
                raise CheckpointError(f"{self._folder} is damaged: tensor {tensor.path} fails its checksum")
        matrix = Matrix.of(self._format(record), arrays)
        if matrix.shape != tensor.shape:
            raise CheckpointError(
                f"tensor {tensor.path} has shape {matrix.shape}, but config.json implies {tensor.shape}"
            )
        return matrix

    def _part(self, part: int) -> Part:
        """The next few parts are read and checksummed in the background, and earlier ones are dropped."""
        wanted = range(part, part + 1 + self._ahead)
        self._parts = {n: self._parts.get(n) or self._reader.submit(self._read_part, n) for n in wanted}
        return self._parts[part].result()

    def _read_part(self, part: int) -> Part:
        path = _part_path(self._folder, part)
        try:
            return {key: (array, _describe(array)) for key, array in _restore(path).items()}
        except Exception as error:  # TensorStore raises many types, the base class among them
            raise CheckpointError(f"{path} is missing or damaged ({first_line(error)[:200]})") from None


def _parsed_scales(scales: Mapping[str, Any]) -> KvScales:
    return {
        key: tuple(map(float, scale)) if isinstance(scale, list) else float(scale)
        for key, scale in scales.items()
    }


def _bytes(array: Any) -> np.ndarray:
    return np.ascontiguousarray(array).view(np.uint8)


def _describe(array: np.ndarray) -> dict[str, Any]:
    checksum = zlib.crc32(_bytes(array).data)
    return {"shape": list(array.shape), "dtype": array.dtype.name, "crc32": checksum}


def _part_path(folder: Path, part: int) -> Path:
    return folder / "weights" / f"{part:05d}"


def _save(path: Path, arrays: Arrays) -> None:
    import orbax.checkpoint as ocp  # slow to import, and most runs never need it

    # When a write fails, each of Orbax's threads prints a traceback that nothing can catch.
    require_room(path.parents[1], sum(array.nbytes + _BOOKKEEPING_BYTES for array in arrays.values()))
    try:
        # Quantised codes do not compress.
        ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_compression=False)).save(
            path, arrays
        )
    except ValueError as error:  # how TensorStore reports a failed write
        raise as_os_error(error) from None


def _restore(path: Path) -> Arrays:
    """With TensorStore, on which Orbax is built, since Orbax's own reading takes twice as long."""
    metadata = json.loads((path / "_METADATA").read_bytes())
    keys = [entry["key_metadata"][0]["key"] for entry in metadata["tree_metadata"].values()]
    files = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{path}/"}}
    driver, context = "zarr3" if metadata.get("use_zarr3") else "zarr", tensorstore.Context()
    opening = [
        tensorstore.open({"driver": driver, "kvstore": files | {"path": key}}, read=True, context=context)
        for key in keys
    ]
    reading = [array.result().read() for array in opening]
    return {key: values.result() for key, values in zip(keys, reading, strict=True)}
