"""An index of a record's events, by type and by the values of their fields."""

from collections import defaultdict
from typing import Any, TypeVar

from edgeproof.checks.values import merge
from edgeproof.schema.record import Answered, Compared, Observations, Record, Tagged, Tasked

T = TypeVar("T", bound=Tagged)


class EventIndex:
    def __init__(self, record: Record) -> None:
        self.header, self.folder = record.header, record.folder
        self._events: dict[type, list[Any]] = defaultdict(list)
        self._indexes: dict[tuple[object, ...], dict[tuple[object, ...], list[Any]]] = {}
        for event in record.events:
            self._events[type(event)].append(event)

    def all(self, kind: type[T], /, **fields: object) -> list[T]:
        if (index := self._indexes.get((kind, *fields))) is None:
            index = self._indexes[kind, *fields] = defaultdict(list)
            for event in self._events[kind]:
                index[tuple(getattr(event, name) for name in fields)].append(event)
        return list(index.get(tuple(fields.values()), ()))

    def last(self, kind: type[T], /, **fields: object) -> T | None:
        return next(reversed(self.all(kind, **fields)), None)

    def tasked(self, group: int, variant: int) -> Tasked:
        """Return how a variant's outputs were read: as plain tensors, unless the record says otherwise."""
        return self.last(Tasked, group=group, variant=variant) or Tasked(group, variant, "tensor")

    def observations(self, group: int, kind: str, subject: int) -> Observations:
        """Return the observations of one comparison, merged over all batches."""
        return merge(event.observations for event in self.all(Compared, group=group, kind=kind, subject=subject))

    def answers(self, group: int, row: int | None) -> dict[int, list[int]]:
        """Return each sample's likeliest classes for a row or, with None, for the baseline's reference."""
        return {k: top for event in self.all(Answered, group=group, row=row) for k, top in event.answers.items()}

    def rows_of(self, group: int) -> list[int]:
        return [row for row, candidate in self.header.candidates.items() if candidate.group == group]
