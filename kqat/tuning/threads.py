"""Sharing the cores between NumPy's linear algebra and TensorFlow's kernels.

NumPy and SciPy each bring an OpenBLAS, whose threads spin for a while after every product. Where
products and TensorFlow's operators alternate, that wastes over a quarter of the cores' time. So
rounding holds each library to one thread, and spreads its large products over threads that sleep.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

from threadpoolctl import ThreadpoolController

from kqat.core import compat

# How many threads should multiply side by side: as many as `serial_blas` took away.
WORKERS = ContextVar("workers", default=1)
# One pool serves a whole job. Each new thread would keep some freed memory in a heap of its own.
_POOL: ContextVar[ThreadPoolExecutor | None] = ContextVar("pool", default=None)


@contextlib.contextmanager
def serial_blas() -> Iterator[None]:
    """Hold BLAS to one thread, so that each matrix product runs on the thread that asks for it."""
    blas = ThreadpoolController().select(user_api="blas")
    workers = min((library["num_threads"] for library in blas.info()), default=1)
    with (
        ThreadPoolExecutor(workers) as pool,
        compat.holding(_POOL, pool),
        compat.holding(WORKERS, workers),
        blas.limit(limits=1),
    ):
        yield


def side_by_side(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """Map `function` over `items`, on the threads of `serial_blas` if that is in force."""
    pool = _POOL.get()
    return pool.map(function, items) if pool else map(function, items)
