"""Samples of differing shapes, on a route that compiles a model for one shape."""

from __future__ import annotations

from typing import Any, Callable, Tuple

from .messages import InputSpec, Spec, Tensors
from .runtimes.base import Session

Shapes = Tuple[Tuple[int, ...], ...]


def shapes_of(inputs: Tensors) -> Shapes:
    return tuple(value.shape for value in inputs)


def for_inputs(spec: Spec, inputs: Tensors) -> Spec:
    """Return the spec with the shapes of these inputs."""
    if not spec.get("inputs"):
        return spec
    return {**spec, "inputs": [{**each, "shape": list(value.shape)} for each, value in zip(spec["inputs"], inputs)]}


def at_extreme(tensor: InputSpec, largest: bool) -> list[int]:
    """Return an input's shape with the least or the greatest size of each axis along which the samples differ."""
    sizes = {axis: most if largest else least for axis, least, most in tensor.get("varying", ())}
    return [sizes.get(axis, size) for axis, size in enumerate(tensor["shape"])]


class SessionPerShape(Session):
    """Opens another session for each shape that the first does not take, and keeps the `most` that were used last."""

    def __init__(
        self, first: Session, inputs: Tensors, spec: Spec, open_session: Callable[[Spec], Session], most: int
    ) -> None:
        self._first = self.current = first
        self._spec, self._open, self._most = spec, open_session, most
        self._own = shapes_of(inputs)
        self._others: dict[Shapes, Session] = {}
        self.reads_back = first.reads_back

    def select(self, inputs: Tensors) -> Session:
        shapes = shapes_of(inputs)
        if shapes == self._own or self._first.takes(shapes):
            self.current = self._first
        elif shapes in self._others:
            self.current = self._others[shapes] = self._others.pop(shapes)
        else:
            self.current = self._first
            if len(self._others) >= self._most:
                del self._others[next(iter(self._others))]
            self.current = self._others[shapes] = self._open(for_inputs(self._spec, inputs))
        return self.current

    def submit(self, inputs: Tensors) -> None:
        self.select(inputs).submit(inputs)

    def read(self) -> list[Any]:
        return self.current.read()

    def reset(self) -> None:
        for session in (self._first, *self._others.values()):
            session.reset()
