"""A delegate that takes nothing. Applied last, it reads from the execution plan what the others took."""

from __future__ import annotations

import ctypes
from ctypes import CFUNCTYPE, POINTER, byref, c_int, c_void_p
from typing import Any, NamedTuple

DELEGATE, CUSTOM = 51, 32
ALLOWS_DYNAMIC_TENSORS = 1
# Its place among a delegate's pointer-sized fields.
OPAQUE_BUILDER = 6


class PlannedNode(NamedTuple):
    index: int  # type: ignore[assignment]
    delegate: str | None
    # The index and type of each of the file's operators that it stands for.
    operators: list[tuple[int, str]]


# The leading fields of TFLite's classic C structures, which only ever grow at the end.
class _Node(ctypes.Structure):
    _fields_ = (
        ("skipped", c_void_p * 5),
        ("partition", POINTER(POINTER(c_int))),
        ("custom", c_void_p * 2),
        ("delegate", POINTER(c_void_p)),
    )


class _Registration(ctypes.Structure):
    _fields_ = (("functions", c_void_p * 5), ("code", ctypes.c_int32), ("name", ctypes.c_char_p))


class _Context(ctypes.Structure):
    _fields_ = (
        ("tensor_count", ctypes.c_size_t),
        ("get_plan", CFUNCTYPE(c_int, c_void_p, c_void_p)),
        ("skipped", c_void_p * 5),
        ("get_node", CFUNCTYPE(c_int, c_void_p, c_int, c_void_p, c_void_p)),
    )


_Prepare = CFUNCTYPE(c_int, POINTER(_Context), c_void_p)


class _Delegate(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("prepare", _Prepare),
        ("buffer_functions", c_void_p * 3),
        ("flags", ctypes.c_int64),
        ("room_to_grow", c_void_p * 4),
    )


class Onlooker:
    def __init__(self) -> None:
        from ai_edge_litert.schema_py_generated import BuiltinOperator

        self._names = {code: name for name, code in vars(BuiltinOperator).items() if name.isupper()}
        # One for each subgraph, in the file's order.
        self.plans: list[list[PlannedNode]] = []
        self._delegate = _Delegate(prepare=_Prepare(self._look), flags=ALLOWS_DYNAMIC_TENSORS)
        self.address = ctypes.addressof(self._delegate)

    def _look(self, context: Any, delegate: int) -> int:
        def fetch(index: int) -> tuple[_Node, int, str]:
            node, registration = POINTER(_Node)(), POINTER(_Registration)()
            context[0].get_node(context, index, byref(node), byref(registration))
            code = registration[0].code
            named = code in (CUSTOM, DELEGATE)
            name = (registration[0].name or b"").decode("utf-8", "replace") if named else self._names.get(code)
            return node[0], code, name or f"BUILTIN_{code}"

        order, plan = POINTER(c_int)(), []
        context[0].get_plan(context, byref(order))
        for index in _integers(order):
            node, code, name = fetch(index)
            members = _members(node) if code == DELEGATE else [index]
            plan.append(PlannedNode(index, name if code == DELEGATE else None, [(k, fetch(k)[2]) for k in members]))
        self.plans.append(plan)
        return 0


def _members(node: _Node) -> list[int]:
    """A partition's list of nodes follows its delegate. An opaque delegate has no `prepare`, and its data between."""
    classic = node.delegate[1] or not node.delegate[OPAQUE_BUILDER]
    return _integers(node.partition[1 if classic else 2])


def _integers(array: Any) -> list[int]:
    return list(array[1 : 1 + array[0]])
