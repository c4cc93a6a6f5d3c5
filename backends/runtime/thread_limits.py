"""Thread limits for BLAS, and a thread pool for kernels that run while other cores are idle."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial

import joblib
from threadpoolctl import LibController, OpenBLASController, ThreadpoolController

from foldwise.backends.runtime.process_settings import ReferenceCounted

# Below this many rows, starting a thread takes longer than its share of the work.
_MIN_THREADED_ROWS = 5_000
_get_cpu_count = cache(joblib.cpu_count)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, which keeps sums reproducible. Parallelism comes from the tasks."""
    with _limit_process_wide_blas(), _limit_blas(thread_local=True):
        yield


def limit_worker_blas() -> None:
    """Extend `limit_blas_threads` to a new worker thread, for libraries with a limit per thread."""
    for library in _find_blas_libraries(thread_local=True):
        _set_thread_count(library, 1)


@contextmanager
def _limit_blas(*, thread_local: bool) -> Iterator[None]:
    with ExitStack() as stack:
        for library in _find_blas_libraries(thread_local=thread_local):
            stack.callback(_set_thread_count, library, library.num_threads)
            _set_thread_count(library, 1)
        yield


_limit_process_wide_blas = ReferenceCounted(partial(_limit_blas, thread_local=False))


@cache
def _find_blas_libraries(*, thread_local: bool) -> list[LibController]:
    """Return the libraries whose limit is per thread (MKL, OpenMP OpenBLAS), or the others."""
    controller = ThreadpoolController()
    openblas = controller.select(internal_api="openblas").select(threading_layer="openmp")
    per_thread = controller.select(internal_api="mkl").lib_controllers + openblas.lib_controllers
    libraries = controller.select(user_api="blas").lib_controllers
    return [library for library in libraries if (library in per_thread) == thread_local]


def _set_thread_count(library: LibController, thread_count: int) -> None:
    # threadpoolctl ignores every thread except the one that last limited OpenBLAS, but a job may
    # run in any thread, and the last job to end restores what the first one saved.
    OpenBLASController.clear_controlling_thread(force=True)
    library.set_num_threads(thread_count)
    OpenBLASController.clear_controlling_thread()


def run_in_threads[T](work: Callable[[T], object], parts: Sequence[T], row_count: int) -> None:
    """Call `work` on each of the independent `parts`, in parallel if `row_count` is large.

    `work` must release the GIL to gain from the threads.
    """
    thread_count = min(len(parts), _get_cpu_count()) if row_count >= _MIN_THREADED_ROWS else 1
    pending = iter(parts)

    def run_pending() -> None:
        for part in pending:
            work(part)

    with ThreadPoolExecutor(_get_cpu_count(), initializer=limit_worker_blas) as pool:
        futures = [pool.submit(run_pending) for _ in range(thread_count - 1)]
        run_pending()
    for future in futures:
        future.result()
