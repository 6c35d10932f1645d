"""What a kernel does not take, the backend declines."""

from collections.abc import Callable
from typing import Any

import pallas_kernels as kernels
from mkd.backends.backend import Declined


def launch(kernel: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    try:
        return kernel(*operands, **options)
    except kernels.Unsupported as error:
        raise Declined(str(error)) from None
