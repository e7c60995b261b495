"""Predicts which operators our delegate takes. The rules mirror its C code, and the tests hold them to it."""

import math
from collections.abc import Collection, Sequence
from pathlib import Path

from msgspec.structs import replace

from edgeproof.checks.placement import Step, summarize
from edgeproof.devices.accel.runtime.binding import KINDS, SEVERAL_INPUTS, WEIGHTED
from edgeproof.devices.rules import Rule, first_broken, refusals
from edgeproof.errors import Refusal
from edgeproof.formats.base import format_of
from edgeproof.formats.description import Model
from edgeproof.formats.read import parsing, read_graph
from edgeproof.formats.tflite.reader import Stored, operators_of
from edgeproof.formats.tflite.reader import StoredOperator as Op
from edgeproof.schema.performance import Placement

LAST_ACTIVATION = 3
ALIASES = ("SQUEEZE", "PADV2")
LISTS_IN_INPUT = ("MEAN", "PAD", "PADV2", "RESHAPE")


def _parts(op: Op) -> tuple[Stored, Stored, Stored | None]:
    data, weights, bias = [*op.inputs, None][:3]
    if data is None or weights is None:
        raise ValueError("an operator lacks its input or its weights")
    return data, weights, bias


def supported_operator(op: Op) -> bool:
    """The delegate has no kernel for this operator.

    Nothing is needed: the runtime computes it. The option rest= says with which kernels.
    """
    return op.type in (*KINDS, *ALIASES)


def eight_bit_tensors(op: Op) -> bool:
    """Its input, weights and output must be all int8 or all uint8, and quantized.

    Quantize the whole model to 8 bits, with a representative data set.
    """
    data, weights, _ = _parts(op)
    same = {data.dtype, weights.dtype, op.outputs[0].dtype} in ({"int8"}, {"uint8"})
    return same and bool(data.scale and op.outputs[0].scale and weights.zero_points)


def constant_weights(op: Op) -> bool:
    """Its weights must be constant and dense, and its bias constant int32 or absent.

    Export it with frozen weights, and without sparsity or a shuffled format.
    """
    _, weights, bias = _parts(op)
    dense = weights.constant and len(weights.data) == math.prod(weights.shape) and not op.option("weightsFormat")
    return dense and (bias is None or (bias.constant and bias.dtype == "int32"))


def symmetric_weights(op: Op) -> bool:
    """int8 weights must have a zero point of 0, and uint8 weights a single scale.

    Quantize it with TFLite's own converter.
    """
    _, weights, _ = _parts(op)
    single = len(weights.zero_points) == 1
    return (
        single
        if weights.dtype == "uint8"
        else not any(weights.zero_points) or (single and op.type == "FULLY_CONNECTED")
    )


def one_group(op: Op) -> bool:
    """A convolution must read all of its input's channels.

    Split a grouped convolution into one for each group.
    """
    data, weights, _ = _parts(op)
    return op.type != "CONV_2D" or len(data.shape) != 4 or data.shape[3] == weights.shape[3]


def clamping_activation(op: Op) -> bool:
    """Its fused activation must be none, ReLU, ReLU6 or ReLU from -1 to 1.

    Make the activation an operator of its own.
    """
    return bool(op.option("fusedActivationFunction") <= LAST_ACTIVATION)


def _data(op: Op) -> list[Stored]:
    return [each for each in op.inputs[: None if op.type in SEVERAL_INPUTS else 1] if each]


def eight_bit_values(op: Op) -> bool:
    """Its inputs and its output must be all int8 or all uint8, and quantized. QUANTIZE may change the type.

    Quantize the whole model to 8 bits, with a representative data set.
    """
    tensors = [*_data(op), op.outputs[0]]
    if op.type == "QUANTIZE" and tensors[0].dtype == "float32":
        tensors = tensors[1:]
    same = op.type == "QUANTIZE" or len({each.dtype for each in tensors}) == 1
    return same and all(
        each.dtype in ("int8", "uint8") and each.scale and len(each.zero_points) == 1 for each in tensors
    )


def computed_input(op: Op) -> bool:
    """At least one of its inputs must be computed.

    Nothing is needed: the runtime folds constants.
    """
    return not all(each.constant for each in _data(op))


def constant_settings(op: Op) -> bool:
    """Its axes, paddings or new shape must be constant int32.

    Export the model with a fixed batch size.
    """
    given = [each for each in op.inputs[1:] if each] if op.type in LISTS_IN_INPUT else []
    return all(each.constant for each in given) and all(each.dtype == "int32" for each in given[:1])


def known_rank(op: Op) -> bool:
    """Its input must have a shape in the file, with at most four axes for ADD, MUL, PAD and CONCATENATION.

    Reshape the tensors to four axes before it.
    """
    rank = max(len(each.shape) for each in _data(op))
    return rank > 0 and 0 not in op.outputs[0].shape and (rank <= 4 or op.type not in (*SEVERAL_INPUTS, "PAD", "PADV2"))


def neighbouring_axes(op: Op) -> bool:
    """The axes that MEAN averages must be neighbours.

    Use one MEAN for each run of axes.
    """
    if op.type != "MEAN":
        return True
    axes = {int(axis) % len(_data(op)[0].shape) for axis in op.constant(1)}
    return bool(axes) and len(axes) == max(axes) - min(axes) + 1


def unpadded_batch(op: Op) -> bool:
    """PAD must leave the first of four axes as it is.

    Pad the other axes only.
    """
    return not op.type.startswith("PAD") or len(_data(op)[0].shape) < 4 or not op.constant(1)[:2].any()


WEIGHTED_RULES: list[Rule[Op]] = [
    eight_bit_tensors,
    constant_weights,
    symmetric_weights,
    one_group,
    clamping_activation,
]
OTHER_RULES: list[Rule[Op]] = [
    supported_operator,
    eight_bit_values,
    computed_input,
    constant_settings,
    known_rank,
    neighbouring_axes,
    unpadded_batch,
    clamping_activation,
]


def _first_broken(op: Op) -> Rule[Op] | None:
    return first_broken(op, WEIGHTED_RULES if op.type in WEIGHTED else OTHER_RULES)


def predict(model: Model) -> Model:
    if model.format != "tflite":
        raise Refusal(
            f"{model.path} is {format_of(model).title}, and the delegate is for LiteRT.", "Give a .tflite file."
        )
    with parsing(Path(model.path), "tflite"):
        operators = operators_of(Path(model.path), model.subgraph)
        broken = {index: rule for index, op in enumerate(operators) if (rule := _first_broken(op))}
    base = Placement("predicted", "accel", accelerator=True)
    placement = summarize(base, _partitioned(operators, broken), lambda: read_graph(model).nodes)
    return replace(model, placement=placement, refused=refusals(operators, broken))


def _partitioned(operators: Sequence[Op], left: Collection[int]) -> list[Step]:
    """Return the operators as steps, partitioned as TFLite does it. `left` are those that stay on the CPU.

    The first operator that is ready starts a partition, and all on its side (CPU or delegate) that become ready join.
    """
    unmade = {tensor.name for op in operators for tensor in op.outputs}
    waiting, steps = list(range(len(operators))), list[Step]()
    while waiting:
        on_cpu, part, later = waiting[0] in left, len(steps), []
        for index in waiting:
            op = operators[index]
            ready = index == waiting[0] or not any(tensor and tensor.name in unmade for tensor in op.inputs)
            if ready and (index in left) == on_cpu:
                unmade.difference_update(tensor.name for tensor in op.outputs)
                steps.append(Step(op.type, None if on_cpu else part, index))
            else:
                later.append(index)
        waiting = later
    return steps
