"""Thread pools, and a queue that consumes their results in submission order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any

_IO_THREAD_COUNT = 16


class OrderedFutureQueue[Result]:
    """A queue of at most `max_pending` futures. Each result goes to `consume`, in order, on the thread that adds."""

    def __init__(self, consume: Callable[[Result], object], max_pending: int) -> None:
        self._consume = consume
        self.max_pending = max_pending
        self._futures: deque[Future[Result]] = deque()

    def add_future(self, future: Future[Result]) -> None:
        """Append `future` and consume the finished ones at the head. Block while over `max_pending` remain."""
        self._futures.append(future)
        while self._futures and (len(self._futures) > self.max_pending or self._futures[0].done()):
            self._consume(self._futures.popleft().result())

    def wait_for_futures(self) -> None:
        """Block until every queued future has finished, without consuming any."""
        wait(self._futures)

    def drain_results(self) -> None:
        """Consume every remaining result."""
        while self._futures:
            self._consume(self._futures.popleft().result())


def make_completed_future[Result](result: Result) -> Future[Result]:
    """Return a future that has already completed with `result`."""
    future: Future[Result] = Future()
    future.set_result(result)
    return future


class _SynchronousExecutor(Executor):
    """Runs each function on the calling thread, so its exceptions propagate from `submit`."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        return make_completed_future(function(*arguments, **keywords))


def create_executor(thread_count: int, exit_stack: ExitStack) -> Executor:
    """Return an executor that shuts down with `exit_stack`. With a `thread_count` of 1 it uses the calling thread."""
    return _SynchronousExecutor() if thread_count == 1 else create_thread_pool(thread_count, exit_stack)


def create_thread_pool(thread_count: int, exit_stack: ExitStack) -> Executor:
    """Return a pool of `thread_count` background threads that shuts down with `exit_stack`."""
    thread_pool = ThreadPoolExecutor(thread_count, "poolcli")
    exit_stack.callback(thread_pool.shutdown, cancel_futures=True)
    return thread_pool


def map_concurrently[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int = _IO_THREAD_COUNT
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, in order, on `thread_count` threads. It suits I/O-bound calls."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, items, buffersize=4 * thread_count)
