"""How weights and KV are stored. A format is a value, and the built-in ones are made as a user's are.

Wherever a format is held, as in `Precision.weights` or `Matrix.format`, a built-in one goes by its name
and any other by its value. So a user's format can never be taken for a built-in one, whatever it is called.
"""

from mkd.formats.interface import KvFormat, Stored, WeightFormat
from mkd.formats.kv import kv_format
from mkd.formats.matrix import Matrix, quantize
from mkd.formats.pages import Pages, Rows, Selected
from mkd.formats.policy import Cached, CachePolicy
from mkd.formats.simulated import Simulated
from mkd.formats.weights import weight_format

__all__ = [
    "CachePolicy",
    "Cached",
    "KvFormat",
    "Matrix",
    "Pages",
    "Rows",
    "Selected",
    "Simulated",
    "Stored",
    "WeightFormat",
    "kv_format",
    "quantize",
    "weight_format",
]
