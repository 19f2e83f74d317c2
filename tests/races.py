"""Finds data races in a plan by listing the bytes that each thread touches, so that no test depends on timing."""

import itertools
from collections import defaultdict

import numpy as np

from lstmc.backend.plan.kernels import THREADS, Gather, Loop, Scatter
from lstmc.backend.plan.views import Space
from lstmc.ir import dims


def races(plan, sizes):
    """A description of each conflict between two threads of a shared loop, at these values of the symbols."""
    sizes = dict.fromkeys(plan.parameters, 0) | sizes
    homes = {buffer: slot for slot in plan.slots for buffer in slot.buffers}
    found = []
    for number, loop in enumerate(plan.steps):
        if not isinstance(loop, Loop) or loop.threads == 1:
            continue
        bound = sizes | {str(THREADS): dims.evaluate(loop.threads, sizes)}
        parts = [_Touched(homes).by(loop.body, inner) for inner in _passes(loop, bound)]
        for one, other in itertools.permutations(parts, 2):
            for home, written in one.written.items():
                if shared := written & (other.read[home] | other.written.get(home, set())):
                    found.append(f"step {number}: {len(shared)} bytes are written by one thread and used by another")
    return found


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
            if isinstance(step, Loop):
                for inner in _passes(step, sizes):
                    self.by(step.body, inner)
                continue
            moved = 1 if isinstance(step, Gather) else 2 if isinstance(step, Scatter) else None
            for position, view in enumerate(step.views):
                axes = list(zip(view.shape, view.strides, strict=True))
                if position == moved:
                    axes.append((step.extent, step.stride))
                self._add(self.read if position < len(step.reads) else self.written, view, axes, sizes)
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
