"""Released names whose modules have moved. Old imports, and pickles that name the old module, still work."""

import importlib
import sys
import types

# Old module: {new module: names}
_MOVED = {
    "quant": {"formats.matrix": ["Matrix", "dequantize", "quantize"]},
    "planner": {"memory.planner": ["Plan", "plan"]},
    "results": {"engine.reports": ["Score", "Stats"]},
    "page_map": {"engine.page_map": ["MappedPage", "PageMap"]},
    "sampling": {"model.sampler": ["Sampler"]},
    "runtime": {},
    "runtime.request": {"scheduler.request": ["Completion", "Request"]},
}


def install() -> None:
    for old, homes in _MOVED.items():
        module = sys.modules[f"mkd.{old}"] = types.ModuleType(f"mkd.{old}", __doc__)
        for home, names in homes.items():
            for name in names:
                setattr(module, name, getattr(importlib.import_module(f"mkd.{home}"), name))
        parent, _, leaf = module.__name__.rpartition(".")
        setattr(sys.modules[parent], leaf, module)
