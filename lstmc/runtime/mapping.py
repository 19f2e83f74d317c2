"""`Model.map`: many independent calls, shared among threads, and stacked where their shapes are equal.

Every route gives the bits that `run` does, so clocks may choose among them. Feeds are read a window at a time.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import numpy as np

from lstmc.errors import Error
from lstmc.ir.calling.signature import to_numpy
from lstmc.ir.types import Array
from lstmc.runtime.executable import Executable
from lstmc.runtime.executor import Shortcut

WINDOW_CALLS, WINDOW_BYTES = 1024, 2**26
QUICK_SECONDS = 12e-6  # a call shorter than this loses more to Python's lock than a second thread gains
SHARED_SECONDS = 1e-3  # the work that pays for waking a thread
STACKING_SECONDS = 10.0  # the work that pays for compiling the executable that takes stacks
FEWEST_STACKED, MOST_STACKED, STACK_BYTES = 4, 32, 2**20
QUIET_SECONDS, TICK_SECONDS = 1.0, 0.1  # before progress shows, and between its reports

T = TypeVar("T")
Outputs = dict[str, Array]
_Stacker = Callable[[list[Any]], list[Outputs] | None]


class Mapper:
    """Makes the calls of one `map`. `stacking` compiles the executable of a pool with no state, which takes stacks."""

    def __init__(self, executable: Executable, stacking: Callable[[], Executable]) -> None:
        self._executable, self._stacking = executable, stacking
        self._results: list[Outputs] = []
        self._seconds = 0.0  # of one call, lately
        self._serial: list[Shortcut] = []  # one for each thread, since each keeps a workspace
        self._stacked: _Stacker | None = None
        self._has_tried_stacking = False

    def map(self, feeds: Iterable[Mapping[str, Any]]) -> list[Outputs]:
        if isinstance(feeds, Mapping):
            raise Error("map takes an iterable of dicts, one for each call; for a single dict, use `run`")
        total, source, threads = operator.length_hint(feeds), iter(feeds), self._executable.threads
        with _progress(total) as show, ThreadPoolExecutor(threads, "lstmc-map") as pool:
            while True:
                # The first call may be slow for reasons of its own, so its time decides little.
                done = len(self._results)
                work = self._seconds * max(total, done) if done > 1 else 0
                tries_stacking = work >= STACKING_SECONDS and not self._has_tried_stacking
                if done == 1 and self._seconds < SHARED_SECONDS:
                    self._loop(itertools.islice(source, 3))
                elif self._seconds < QUICK_SECONDS or not (threads > 1 or self._stacked or tries_stacking):
                    count = math.ceil(min(8 * done, WINDOW_CALLS, TICK_SECONDS / self._seconds)) if done else 1
                    self._loop(itertools.islice(source, count))
                else:
                    # A generator may fill one array again for each feed.
                    following = itertools.islice(source, WINDOW_CALLS if done > 1 else threads)
                    window = list(following if isinstance(feeds, list | tuple) else _copies(following))
                    if tries_stacking:
                        self._try_stacking(window)
                    self._share(window, pool, show)
                if len(self._results) == done:
                    return self._results
                show(len(self._results))

    def _loop(self, feeds: Iterator[Mapping[str, Any]]) -> None:
        results, shortcut = self._results, self._executable.shortcut
        done, start = len(results), time.perf_counter()
        for feed in feeds:
            results.append(shortcut(feed) or self._checked(feed, len(results)))
        self._seconds = (time.perf_counter() - start + 1e-9) / max(len(results) - done, 1)

    def _checked(self, feed: Any, number: int) -> Outputs:
        try:
            return self._executable.run_checked(feed)
        except Error as error:
            error.args = (f"feed {number}: {error}",)
            raise

    def _share(self, window: list[Any], pool: ThreadPoolExecutor, show: Callable[[int], None]) -> None:
        """Each thread takes the next stack, or else the next feed, until none is left. The caller's is one of them."""
        stacks, done = deque(_equal_shapes(window) if self._stacked else ()), len(self._results)
        places = deque(sorted(set(range(len(window))).difference(*stacks)))
        results: dict[int, Outputs | Error] = {}

        def work(shortcut: Shortcut, report: Callable[[int], object]) -> None:
            for stack in _taken(stacks):
                if self._stacked and (outputs := self._stacked([window[place] for place in stack])):
                    results.update(zip(stack, outputs, strict=True))
                else:
                    places.extend(stack)
                report(done + len(results))
            for place in _taken(places):
                try:
                    results[place] = shortcut(window[place]) or self._checked(window[place], done + place)
                except Error as error:
                    results[place] = error
                report(done + len(results))

        count = min(self._executable.threads, len(stacks) + len(places))
        count = min(count, math.ceil(len(window) * self._seconds / SHARED_SECONDS))
        while count > 1 and len(self._serial) < count:
            self._serial.append(self._executable.serial_shortcut())
        own, *others = self._serial[:count] if count > 1 else [self._executable.shortcut]
        start, helpers = time.thread_time(), [pool.submit(work, each, lambda _: None) for each in others]
        try:
            work(own, show)
        except BaseException:  # such as Ctrl-C, after which the others must stop too
            stacks.clear()
            places.clear()
            raise
        for helper in helpers:
            helper.result()
        if window and not self._stacked:
            self._seconds = (time.thread_time() - start + 1e-9) * count / len(window)
        for place in range(len(window)):
            if isinstance(result := results[place], Error):
                raise result
            self._results.append(result)

    def _try_stacking(self, window: list[Any]) -> None:
        """Keeps an executable for stacks if most feeds can go in one, the model can have one, and it is faster."""
        self._has_tried_stacking, stacks = True, list(_equal_shapes(window))
        if 2 * sum(map(len, stacks)) > len(window):
            with contextlib.suppress(Error):
                pooled, single = self._stacking(), self._executable.serial_shortcut()
                run = partial(_run_stacked, pooled.serial_shortcut(), next(iter(pooled.outline.inputs)))
                feeds = [window[place] for place in sorted(stacks, key=len)[len(stacks) // 2]]
                if run(feeds) and _timed(run, feeds) < 0.8 * sum(_timed(single, feed) for feed in feeds):
                    self._stacked = run


def _run_stacked(shortcut: Shortcut, rows: str, feeds: list[Any]) -> list[Outputs] | None:
    """Gives None if anything is amiss, which the single calls will then explain."""
    stacks = {name: np.stack([feed[name] for feed in feeds]) for name in feeds[0]}
    outputs = None if rows in stacks else shortcut({rows: np.arange(len(feeds)), **stacks})
    return [{name: x[row, ...] for name, x in outputs.items()} for row in range(len(feeds))] if outputs else None


def _taken(queue: deque[T]) -> Iterator[T]:
    """Empties a queue, which other threads may be emptying too."""
    with contextlib.suppress(IndexError):
        while True:
            yield queue.popleft()


def _copies(source: Iterator[Any]) -> Iterator[Any]:
    size = 0
    for feed in source:
        if isinstance(feed, Mapping):
            feed = {name: _copied(x, name) for name, x in feed.items()}
            size += sum(getattr(x, "nbytes", 0) for x in feed.values())
        yield feed
        if size >= WINDOW_BYTES:
            return


def _copied(value: Any, name: str) -> Any:
    """Lists stay lists, since their numbers have no type."""
    if type(value) is np.ndarray:
        return value.copy()
    if isinstance(value, list | tuple):
        return [_copied(item, name) for item in value]
    return value if isinstance(value, int | float | None) else to_numpy(value, f"input {name!r}").copy()


def _equal_shapes(window: list[Any]) -> Iterator[Sequence[int]]:
    """Groups of the places of feeds whose arrays can be stacked."""
    groups = defaultdict(list)
    for place, feed in enumerate(window):
        if type(feed) is dict and all(type(x) is np.ndarray for x in feed.values()):
            groups[tuple((name, x.shape, x.dtype) for name, x in feed.items())].append(place)
    for places in groups.values():
        most = min(MOST_STACKED, STACK_BYTES // (1 + sum(x.nbytes for x in window[places[0]].values())))
        if min(most, len(places)) >= FEWEST_STACKED:
            parts = math.ceil(len(places) / most)
            yield from (places[part::parts] for part in range(parts))


def _timed(function: Callable[[Any], object], argument: Any) -> float:
    start = time.thread_time()
    function(argument)
    return time.thread_time() - start


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that is told how many calls are done. On a terminal, a long wait gets a bar."""
    is_terminal, start, bar = bool(sys.stderr and sys.stderr.isatty()), time.monotonic(), None

    def show(done: int) -> None:
        nonlocal bar
        if is_terminal and not bar and time.monotonic() > start + QUIET_SECONDS:
            from rich import console, progress  # slow to import

            columns = *progress.Progress.get_default_columns(), progress.MofNCompleteColumn()
            terminal = console.Console(stderr=True)
            bar = stack.enter_context(
                progress.Progress(*columns, console=terminal, transient=True, redirect_stdout=False)
            )
            bar.add_task("map", total=total or None)
        if bar:
            bar.update(bar.task_ids[0], completed=done)

    with contextlib.ExitStack() as stack:
        yield show
