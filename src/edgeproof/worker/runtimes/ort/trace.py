"""Reads the events of ONNX Runtime's profiler."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

from ..base import Fields, kernel, step
from .providers import CPU, SUFFIX, Provider

ENDING = "_kernel_time"
HEAVY = re.compile(r"Conv|Gemm|MatMul|LSTM|GRU|RNN|Attention|Einsum")
MOVES_DATA = re.compile(r"Cast|Reorder|Memcpy|Transpose|Reshape")
PRECISIONS = {"float": "fp32", "double": "fp64", "float16": "fp16", "int8": "int8", "uint8": "int8"}


def _node(event: Fields) -> Fields:
    name, node = event["name"][: -len(ENDING)], event["args"]
    # A node without a name is called after its place in the file.
    unnamed = name == f"{node['op_name']}_{node.get('node_index')}"
    return dict(node, name=name, index=int(node["node_index"]) if unnamed else None, us=event["dur"])


def nodes(events: list[Fields]) -> list[Fields]:
    """Each once, though a loop runs it often."""
    return list({e["name"]: _node(e) for e in events if e["name"].endswith(ENDING)}.values())


def steps(ran: list[Fields], provider: Provider) -> list[Fields]:
    """A partition ends where the CPU takes over data. Its sums on shapes need none, and end none."""
    found: list[Fields] = []
    partition, copied_back, ended = 0, False, False
    for node in ran:
        kind = node["op_name"]
        if kind.startswith("Memcpy"):
            copied_back = copied_back or kind == "MemcpyToHost"
            continue
        on_device = node["provider"] in provider.same_device
        if on_device:
            partition, ended = partition + ended, False
            copied_back = False
        elif copied_back or not provider.memory:
            ended = True
        found.append(
            step(kind, partition if on_device else None, node["index"], node["name"], bool(HEAVY.search(kind)))
        )
    return found


def compiled_counts(session: Any, provider: Provider) -> Fields:
    """A provider that compiles shows each of its partitions as one kernel, so its operators are counted apart."""
    parts: list[Any] = getattr(session, "get_provider_graph_assignment_info", list)()
    sizes = [len(part.get_nodes()) for part in parts if part.ep_name in provider.same_device]
    if max(sizes, default=0) <= 1:
        return {}
    # Its kernels' inputs do not tell what it computes in; its options may.
    asked = [key for key, value in provider.options.items() if value.lower() in ("1", "true")]
    narrow = [name for name in ("int8", "bf16", "fp16") if any(name in key for key in asked)]
    narrow += [v.lower() for k, v in provider.options.items() if k == "precision" and v.lower() == "fp16"]
    return {"ops_on_device": sum(sizes), "merged": True, "kernels": dict.fromkeys(narrow, 1)}


def precisions(ran: list[Fields]) -> list[str]:
    heavy = [node for node in ran if HEAVY.search(node["op_name"])]
    others = [node for node in ran if not MOVES_DATA.match(node["op_name"])]
    return [precision for precision in map(_precision, heavy or others) if precision]


def _precision(node: Fields) -> str | None:
    if re.search(r"DynamicQuantize|QAttention", node["op_name"]):
        return "int8"
    if "NBits" in node["op_name"]:
        return "packed-weights"
    types = [name for entry in node.get("input_type_shape", []) for name in entry]
    return PRECISIONS.get(types[0]) if types else None


def kernels(events: list[Fields], provider: Provider) -> list[list[Fields]]:
    """For each call. On a GPU, a node's own time is only that of queueing it; some builds also time the kernels."""
    runs = [event for event in events if event["name"] == "model_run"]
    on_gpu: dict[str, float] = defaultdict(float)
    for event in events:
        if event.get("cat") == "Kernel" and "parent_name" in event["args"]:
            on_gpu[event["args"]["parent_name"].replace(ENDING, "")] += event["dur"] / len(runs)
        elif event.get("cat") == "Api" and "&" in event["name"]:
            on_gpu[event["name"].split("&")[0]] += event["dur"] / len(runs)
    calls: list[list[Fields]] = [[]]
    for event in events:
        if event["name"] == "model_run":
            calls.append([])
        elif event["name"].endswith(ENDING):
            node = _node(event)
            if node["op_name"] in ("If", "Loop", "Scan"):  # Its time is that of the nodes inside it.
                continue
            on_device = node["provider"] in provider.same_device
            code = " ".join(filter(None, [node["provider"].replace(SUFFIX, ""), node["op_name"], _precision(node)]))
            lazy = node["provider"] != CPU and provider.memory is not None and "TRTKernel" not in node["op_name"]
            time = on_gpu.get(node["name"], 0) if lazy and on_gpu else node["us"]
            calls[-1].append(
                kernel(node["op_name"], code, on_device, time, node["index"], node["name"], lazy and not on_gpu)
            )
    return calls[:-1]
