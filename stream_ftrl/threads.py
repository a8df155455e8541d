"""How the feed, the pipeline and the trainer hand work to other threads.

The main thread owns the state and decides what happens next. It hands jobs to *stages*. A stage is
one thread that does its jobs in order, and each result or error comes back to the main thread.
Kernels and Kafka's clients release the GIL, so stages really run side by side.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

Result = TypeVar("Result")


def read_ahead(items: Iterator[Result]) -> Generator[Result, None, None]:
    """Yield the items, each made on another thread while the one before it is in use."""
    with ThreadPoolExecutor(1, "ahead") as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


class _Job(NamedTuple):
    future: Future[Any]
    then: Callable[[Any], object] | None


class Stage:
    """A thread that does jobs in order. One thread at a time may call it."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        self._jobs: deque[_Job] = deque()

    @property
    def backlog(self) -> int:
        """How many jobs have not been collected."""
        return len(self._jobs)

    def submit(
        self, job: Callable[[], Result], then: Callable[[Result], object] | None = None
    ) -> Future[Result]:
        """Queue a job. `then` gets its result, on the caller's thread, once it is collected."""
        future = self._thread.submit(job)
        self._jobs.append(_Job(future, then))
        return future

    def collect(self, most_left: int | None = None) -> None:
        """Take the results of the finished jobs, and raise the error of one that has failed.

        With `most_left`, wait until no more than so many jobs remain.
        """
        while self._jobs:
            must_wait = most_left is not None and len(self._jobs) > most_left
            if not (must_wait or self._jobs[0].future.done()):
                return
            job = self._jobs.popleft()
            result = job.future.result()
            if job.then:
                job.then(result)

    def wait(self) -> None:
        """Wait for all jobs, and collect them."""
        self.collect(most_left=0)

    def idle(self) -> bool:
        """Collect what is finished, and return whether that was all."""
        self.collect()
        return not self._jobs

    def close(self, wait: bool = True) -> None:
        """Drop the jobs that have not begun. With `wait`, let the running one end first."""
        self._thread.shutdown(wait, cancel_futures=True)
        self._jobs.clear()
