"""Finds data races in a plan by listing the bytes that each thread touches, so that no test depends on timing."""

import itertools
from collections import defaultdict

import numpy as np

from lstmc.backend.plan.kernels import THREADS, Gather, LoopStep, Map, Product, Scatter
from lstmc.backend.plan.views import Space
from lstmc.ir.shapes import dims


def races(plan, sizes):
    """A description of each conflict within a kernel or between a shared loop's threads, at these sizes."""
    sizes = dict.fromkeys(plan.module.symbols, 0) | sizes
    homes = {buffer: (slot, slot.parts.get(buffer)) for slot in plan.slots for buffer in slot.buffers}
    found = list(_overlaps(plan.steps, homes, sizes | {str(THREADS): 1}))
    for number, loop in enumerate(plan.steps):
        if not isinstance(loop, LoopStep) or loop.threads == 1:
            continue
        bound = sizes | {str(THREADS): dims.evaluate(loop.threads, sizes)}
        parts = [_Touched(homes).by(loop.body, inner) for inner in _passes(loop, bound)]
        for one, other in itertools.permutations(parts, 2):
            for home, written in one.written.items():
                if shared := written & (other.read[home] | other.written.get(home, set())):
                    found.append(f"step {number}: {len(shared)} bytes are written by one thread and used by another")
    return found


def _overlaps(steps, homes, sizes):
    """A kernel's vectors, tiles and threads go in any order, so it may overwrite only the element that it just read."""
    for step in steps:
        if isinstance(step, LoopStep):
            for inner in itertools.islice(_passes(step, sizes), 2):
                yield from _overlaps(step.body, homes, inner)
            continue
        first_elementwise = 0 if type(step) is Map else 2 if isinstance(step, Product) else len(step.reads)
        for (position, view), (later, written) in itertools.combinations(enumerate(step.views), 2):
            if later < len(step.reads) or len({homes.get(v.buffer, v.buffer) for v in (view, written)}) > 1:
                continue
            if position >= first_elementwise and view.broadcast(view.shape) == written.broadcast(written.shape):
                continue
            one, other = (_Touched(homes).through(step, index, sizes) for index in (position, later))
            if any(touched & other.written[home] for home, touched in (one.read | one.written).items()):
                yield f"a {type(step).__name__} overwrites its view {position} through its view {later}"


def _passes(loop, sizes):
    start = dims.evaluate(loop.start, sizes)
    for index in range(start, start + dims.evaluate(loop.count, sizes)):
        inner = sizes | {str(loop.index): index}
        for name, value in loop.lets:
            inner[str(name)] = dims.evaluate(value, inner)
        yield inner


class _Touched:
    def __init__(self, homes):
        self.homes, self.read, self.written = homes, defaultdict(set), defaultdict(set)

    def by(self, steps, sizes):
        for step in steps:
            if isinstance(step, LoopStep):
                for inner in _passes(step, sizes):
                    self.by(step.body, inner)
                continue
            for position in range(len(step.views)):
                self.through(step, position, sizes)
        return self

    def through(self, kernel, position, sizes):
        view = kernel.views[position]
        axes = list(zip(view.shape, view.strides, strict=True))
        if position == (1 if isinstance(kernel, Gather) else 2 if isinstance(kernel, Scatter) else None):
            axes.append((kernel.extent, kernel.stride))
        self._add(self.read if position < len(kernel.reads) else self.written, view, axes, sizes)
        return self

    def _add(self, touched, view, axes, sizes):
        buffer = view.buffer
        if buffer.space is Space.CHOICE:
            buffer = buffer.choices[dims.evaluate(buffer.chooser, sizes)]
        if buffer.space not in (Space.WORKSPACE, Space.OUTPUT):
            return
        elements = np.array([dims.evaluate(view.offset, sizes)])
        for size, stride in axes:
            steps = np.arange(dims.evaluate(size, sizes)) * dims.evaluate(stride, sizes)
            elements = np.unique(np.add.outer(elements, steps))
        width = buffer.dtype.itemsize
        touched[self.homes.get(buffer, buffer)].update(np.add.outer(elements * width, range(width)).ravel().tolist())
