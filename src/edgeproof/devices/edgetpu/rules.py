"""Predicts what edgetpu_compiler 16 maps, as far as Coral's table of operators and compiled files tell."""

import math
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from edgeproof.checks.placement import Step, summarize
from edgeproof.devices.rules import Rule, first_broken, refusals
from edgeproof.errors import Refusal
from edgeproof.formats.base import format_of
from edgeproof.formats.description import Model
from edgeproof.formats.read import parsing, read_graph
from edgeproof.formats.tflite.reader import StoredOperator, operators_of
from edgeproof.formats.tflite.reader import StoredOperator as Op
from edgeproof.notes import Note
from edgeproof.schema.performance import Placement

REDUCTIONS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV", "PRELU")
SUPPORTED = {
    *REDUCTIONS,
    *WEIGHTED,
    *("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "RSQRT", "QUANTIZE", "BATCH_MATMUL"),
    *("LOGISTIC", "TANH", "RELU", "RELU6", "RELU_N1_TO_1", "SOFTMAX", "L2_NORMALIZATION"),
    *("AVERAGE_POOL_2D", "MAX_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
    *("CONCATENATION", "PACK", "PAD", "SPLIT", "SLICE", "STRIDED_SLICE", "SPACE_TO_DEPTH", "TRANSPOSE"),
    *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"),
}
ELEMENTWISE = ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "BATCH_MATMUL", "CONCATENATION", "PACK")
LARGEST_SOFTMAX = 16000
# Compiled files show a factor of 2 mapped and one of 33 refused. The limit between them is not published.
LARGEST_RESIZE = 8


def float_edge(op: Op) -> bool:
    """Conversions between float and int8 run on the CPU.

    Convert the model with int8 or uint8 inputs and outputs, and quantize every layer.
    """
    return op.type not in ("QUANTIZE", "DEQUANTIZE") or all("float" not in t.dtype for t in op.activations)


def leaky_relu(op: Op) -> bool:
    """The Edge TPU has no LeakyReLU.

    Use PReLU with a constant slope, which computes the same, or train with ReLU6.
    """
    return op.type != "LEAKY_RELU"


def supported_operator(op: Op) -> bool:
    """The Edge TPU does not have this operator.

    Replace it with supported ones, or move it to the end of the model or into your own code.
    """
    return op.type in SUPPORTED


def eight_bit_tensors(op: Op) -> bool:
    """Its tensors must be quantized to int8 or uint8.

    Quantize the whole model, with a representative data set. Keep index arithmetic at the end of the model.
    """
    return all(tensor.dtype in ("int8", "uint8") and tensor.scale for tensor in op.activations)


def fixed_shapes(op: Op) -> bool:
    """Its shapes must be fixed; only the batch may be open, and counts as 1.

    Export the model with fixed input sizes.
    """
    return all(None not in tensor.declared[1:] for tensor in op.activations)


def constant_parameters(op: Op) -> bool:
    """Its weights, axes and sizes must be constants.

    Export with fixed shapes, so that the converter folds what computes them.
    """
    return op.type in ELEMENTWISE or sum(not (t.constant or t.variable) for t in op.inputs if t) == 1


def three_dimensions(op: Op) -> bool:
    """Only the three innermost dimensions of a tensor may exceed 1.

    Use a batch of 1, or merge the outer dimensions.
    """
    return all(math.prod(tensor.shape[:-3]) == 1 for tensor in op.activations)


def equal_dilation(op: Op) -> bool:
    """A convolution must have the same dilation in x and y.

    Give it equal dilations; along a side of length 1 the value has no effect.
    """
    return bool(op.option("dilationWFactor") == op.option("dilationHFactor"))


def no_fused_activation(op: Op) -> bool:
    """Pooling and concatenation take no fused activation.

    Apply the activation before it.
    """
    return op.type not in ("AVERAGE_POOL_2D", "MAX_POOL_2D", "CONCATENATION") or not op.option(
        "fusedActivationFunction"
    )


def constant_concatenation(op: Op) -> bool:
    """A constant in a concatenation must be all zeros, and one of just two inputs.

    Feed the constant as an input, or use padding.
    """
    constants = [tensor for tensor in op.inputs if tensor and tensor.constant] if op.type == "CONCATENATION" else []
    return all(len(op.inputs) == 2 and (tensor.values == tensor.zero_point).all() for tensor in constants)


def flat_fully_connected(op: Op) -> bool:
    """A fully connected layer must have a one-dimensional output, and weights in the default format.

    Write it as a 1x1 convolution.
    """
    return op.type != "FULLY_CONNECTED" or (math.prod(op.outputs[0].shape[:-1]) == 1 and not op.option("weightsFormat"))


def not_over_batch(op: Op) -> bool:
    """It may not work along the batch dimension.

    Keep a batch of 1, and use another axis.
    """
    rank = len(op.outputs[0].shape if op.type == "PACK" else op.activations[0].shape)
    if op.type == "PAD":
        return rank < 4 or not op.constant(1)[:2].any()
    axes = op.constant(1) if op.type in REDUCTIONS else op.constant(0) if op.type == "SPLIT" else [op.option("axis")]
    return op.type not in (*REDUCTIONS, "SPLIT", "PACK") or rank < 4 or all(axis % rank for axis in axes)


def mean_over_channels(op: Op) -> bool:
    """A mean over the channels needs a multiple of 4 of them.

    Pad the channels, or use a 1x1 convolution.
    """
    shape = op.activations[0].shape
    return op.type != "MEAN" or not shape or len(shape) - 1 not in op.constant(1) % len(shape) or shape[-1] % 4 == 0


def flat_slope(op: Op) -> bool:
    """PReLU's slope must be one-dimensional.

    Share it over height and width (shared_axes=[1, 2] in Keras).
    """
    return op.type != "PRELU" or all(math.prod(tensor.shape[:-1]) == 1 for tensor in op.inputs[1:] if tensor)


def flat_softmax(op: Op) -> bool:
    """Softmax may run over at most 16,000 elements.

    Leave it to your own code; it does not change which class wins.
    """
    # Coral's table asks for a one-dimensional input, but compiler 16 maps the softmax of an attention block.
    return op.type != "SOFTMAX" or math.prod(op.outputs[0].shape[-1:]) <= LARGEST_SOFTMAX


def leading_squeeze(op: Op) -> bool:
    """Squeeze may remove only leading dimensions.

    Use a reshape.
    """
    before, after = op.activations[0].shape, op.outputs[0].shape
    return op.type != "SQUEEZE" or before[len(before) - len(after) :] == after


def unit_strides(op: Op) -> bool:
    """A strided slice needs strides of 1, and no ellipsis or new axis.

    Use a convolution or a pooling with that stride, or SPACE_TO_DEPTH.
    """
    if op.type != "STRIDED_SLICE":
        return True
    return bool((op.constant(3) == 1).all()) and not op.option("ellipsisMask") and not op.option("newAxisMask")


def small_resize(op: Op) -> bool:
    """A bilinear resize by a large factor is refused, as it would lose precision. The limit of 8 is a guess.

    Resize in steps of 2, use nearest neighbours, or resize in your own code.
    """
    sizes = zip(op.activations[0].shape[1:3], op.outputs[0].shape[1:3], strict=False)
    return op.type != "RESIZE_BILINEAR" or all(after <= LARGEST_RESIZE * before for before, after in sizes)


def one_partition(op: Op) -> bool:
    """The Edge TPU gets one partition, and this depends on an operator that left it.

    Mend the operators listed before it.
    """
    return False


RULES: list[Rule[Op]] = [
    float_edge,
    leaky_relu,
    supported_operator,
    eight_bit_tensors,
    fixed_shapes,
    constant_parameters,
    three_dimensions,
    equal_dilation,
    no_fused_activation,
    constant_concatenation,
    flat_fully_connected,
    not_over_batch,
    mean_over_channels,
    flat_slope,
    flat_softmax,
    leading_squeeze,
    unit_strides,
    small_resize,
]


# Predicts the compiler's mapping of a plain model.

# The least that the compiler's logs show as free for parameters.
CACHE_BYTES = 6.9 * 2**20


def predict(model: Model) -> Model:
    if model.format != "tflite":
        problem = f"{model.path} is {format_of(model).title}, and the Edge TPU's compiler reads only TFLite."
        raise Refusal(problem, "Convert it to a fully quantized TFLite file first.")
    with parsing(Path(model.path), "tflite"):
        operators = operators_of(Path(model.path), model.subgraph)
        broken = _refused(operators)
    steps = [Step(op.type, None if k in broken else 0, k) for k, op in enumerate(operators)]
    # As the compiled file has them: what comes before the partition, the partition, and the rest.
    before = _upstream(operators, broken)
    order = sorted(steps, key=lambda step: 0 if step.index in before else 1 if step.partition == 0 else 2)
    placement = summarize(Placement("predicted", "Edge TPU", accelerator=True), order, lambda: read_graph(model).nodes)
    weights = {t.name: len(t.data) for k, op in enumerate(operators) if k not in broken for t in op.inputs if t}
    notes = list(model.notes)
    if sum(weights.values()) > CACHE_BYTES:
        message = (
            f"The mapped part has {sum(weights.values()) / 2**20:.1f} MiB of parameters, and the chip caches 7 to 8. "
            "The rest would cross the link on every inference."
        )
        notes.append(Note("parameters-streamed", message))
    if any(None in (tensor.shape or ()) for tensor in model.inputs):
        message = "The compiler can refuse a file with a dynamic input dimension. Export it with fixed sizes."
        notes.append(Note("open-shape", message))
    return replace(model, placement=placement, refused=refusals(operators, broken), notes=notes)


def _refused(operators: Sequence[StoredOperator]) -> dict[int, Rule[StoredOperator]]:
    """Return, by index, the rule that keeps each refused operator on the CPU.

    Only the first partition is mapped: CPU operators may feed it, but none may lie in its middle.
    """
    broken: dict[int, Rule[StoredOperator]] = {}
    from_device: set[str] = set()
    past_device: set[str] = set()
    for index, op in enumerate(operators):
        sources = {tensor.name for tensor in op.inputs if tensor}
        rule = first_broken(op, RULES) or (one_partition if sources & past_device else None)
        if rule:
            broken[index] = rule
        if not rule or sources & (from_device | past_device):
            (past_device if rule else from_device).update(tensor.name for tensor in op.outputs)
    return broken


def _upstream(operators: Sequence[StoredOperator], broken: dict[int, Rule[StoredOperator]]) -> set[int]:
    """Return the indices of the CPU operators that feed the partition."""
    needed: set[str] = set()
    found = set()
    for index, op in reversed(list(enumerate(operators))):
        if index not in broken or any(tensor.name in needed for tensor in op.outputs):
            needed.update(tensor.name for tensor in op.inputs if tensor)
            found.add(index)
    return found & broken.keys()
