"""Seeded quantized TFLite models."""

import itertools
from functools import partial

import builders
import numpy as np

from edgeproof.microbench.tflite_writer import Graph, options

STEPS = {"strideH": 1, "strideW": 1, "dilationHFactor": 1, "dilationWFactor": 1}
KINDS = {  # the filter's shape and the options of a layer from 1 channel to 64
    "CONV_2D": ((64, 1, 1, 1), options("Conv2D", **STEPS)),
    "DEPTHWISE_CONV_2D": ((1, 1, 1, 64), options("DepthwiseConv2D", depthMultiplier=64, **STEPS)),
    "FULLY_CONNECTED": ((64, 1), options("FullyConnected", keepNumDims=True)),
}

ACTIVATIONS = ("QUANTIZE", "LOGISTIC", "TANH", "HARD_SWISH", "LEAKY_RELU", "RELU", "RELU6", "RELU_N1_TO_1", "SOFTMAX")


class Net:
    """Builds layer by layer. A value is a tensor's index, its shape, its scale and its zero point."""

    def __init__(self, seed, shape, dtype=np.int8, scale=0.02):
        self.rng, self.graph, self.dtype, self.count = np.random.default_rng(seed), Graph(), dtype, 0
        self.start = self.value(shape, scale)
        self.graph.inputs = [self.start[0]]

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def value(self, shape, scale):
        self.count += 1
        zero = int(np.iinfo(self.dtype).min + self.pick(0, 255, *self.rng.integers(60, 200, 6)))
        index = self.graph.tensor(f"t{self.count}", shape, self.dtype, scale=scale, zero_point=zero)
        return index, tuple(shape), scale, zero

    def weighted(self, kind, source, weight_shape, out_shape, settings, bias=True, zero_point=None, one_scale=False):
        axis, limits = 3 * (kind == "DEPTHWISE_CONV_2D"), np.iinfo(self.dtype)
        channels, signed = weight_shape[axis], self.dtype == np.int8
        scales = np.float32(
            self.rng.uniform(0.002, 0.02, channels if signed and self.pick(0, 1, 1) and not one_scale else 1)
        )
        weights = self.rng.integers(limits.min + signed, limits.max + 1, weight_shape).astype(self.dtype)
        zero = (0 if signed else int(self.rng.integers(90, 160))) if zero_point is None else zero_point
        inputs = [
            source[0],
            self.graph.constant(f"w{self.count}", weights, scale=scales, zero_point=zero, axis=axis),
            -1,
        ]
        if bias:
            values = self.rng.integers(-2000, 2000, channels).astype(np.int32)
            inputs[2] = self.graph.constant(f"b{self.count}", values, scale=scales * np.float32(source[2]))
        result = self.value(out_shape, source[2] * 0.011 * 70 * np.sqrt(weights.size / channels))
        self.graph.op(kind, inputs, [result[0]], settings, version=3)
        return result

    def convolve(
        self, source, channels, kernel=(3, 3), stride=(1, 1), dilation=(1, 1), same=True, depthwise=False, **more
    ):
        batch, *sides, depth = source[1]
        spans = [1 if same else (k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
        sides = [-1 if n < 0 else (n - span) // s + 1 for n, span, s in zip(sides, spans, stride, strict=True)]
        fields = {"padding": int(not same), "fusedActivationFunction": more.pop("activation", 0)}
        fields |= dict(
            zip(("strideH", "strideW", "dilationHFactor", "dilationWFactor"), (*stride, *dilation), strict=True)
        )
        if depthwise:
            settings = options("DepthwiseConv2D", depthMultiplier=channels // depth, **fields)
            return self.weighted(
                "DEPTHWISE_CONV_2D", source, (1, *kernel, channels), (batch, *sides, channels), settings, **more
            )
        shape = (channels, *kernel, depth // more.pop("groups", 1))
        return self.weighted("CONV_2D", source, shape, (batch, *sides, channels), options("Conv2D", **fields), **more)

    def dense(self, source, width, keep=False, **more):
        shape = source[1]
        rows = shape[:-1] if keep else (-1 if -1 in shape else int(np.prod(shape[:-1])),)
        settings = options("FullyConnected", keepNumDims=keep, fusedActivationFunction=self.pick(0, 1))
        return self.weighted("FULLY_CONNECTED", source, (width, shape[-1]), (*rows, width), settings, **more)

    def plain(self, kind, sources, shape, settings=None, constants=(), levels=None, dtype=None):
        """An operator without weights. `levels` are its output's scale and zero point; by default the input's."""
        self.count += 1
        scale, zero = levels or sources[0][2:]
        more = [self.graph.constant(f"c{self.count}-{k}", np.int32(each)) for k, each in enumerate(constants)]
        index = self.graph.tensor(f"t{self.count}", shape, dtype or self.dtype, scale=scale, zero_point=zero)
        self.graph.op(kind, [*(source[0] for source in sources), *more], [index], settings)
        return index, tuple(shape), scale, zero

    def levels(self, scale):
        """A scale near this one, sometimes by a power of two, which makes ties; and any zero point."""
        factor = self.pick(1, 2, 0.5, *self.rng.uniform(0.4, 2.5, 4))
        return float(np.float32(scale) * np.float32(factor)), int(np.iinfo(self.dtype).min + self.rng.integers(256))

    def constant(self, shape):
        self.count += 1
        values, (scale, zero) = self.rng.integers(0, 256, shape).astype(self.dtype), self.levels(0.03)
        return self.graph.constant(f"c{self.count}", values, scale=scale, zero_point=zero), tuple(shape), scale, zero

    def combine(self, kind, a, b):
        pairs = itertools.zip_longest(a[1][::-1], b[1][::-1], fillvalue=1)
        shape = [-1 if -1 in pair else max(pair) for pair in pairs][::-1]
        settings = options(kind.title(), fusedActivationFunction=self.pick(0, 0, 1, 3))
        return self.plain(
            kind, [a, b], shape, settings, levels=self.levels(a[2] + b[2] if kind == "ADD" else 90 * a[2] * b[2])
        )

    def pool(self, kind, source, window, stride, same=True):
        batch, *sides, depth = source[1]
        sides = [
            -1 if n < 0 else (n - (1 if same else k)) // s + 1 for n, k, s in zip(sides, window, stride, strict=True)
        ]
        fields = dict(zip(("filterHeight", "filterWidth", "strideH", "strideW"), (*window, *stride), strict=True))
        settings = options("Pool2D", padding=int(not same), fusedActivationFunction=self.pick(0, 0, 3), **fields)
        return self.plain(kind, [source], (batch, *sides, depth), settings)

    def mean(self, source, axes, keep=True):
        shape = [1 if k in axes else n for k, n in enumerate(source[1]) if keep or k not in axes]
        levels = self.pick(None, self.levels(source[2] / 2))
        return self.plain("MEAN", [source], shape, options("Reducer", keepDims=keep), [axes], levels)

    def pad(self, source, margins):
        shape = [-1 if n < 0 else n + sum(pair) for n, pair in zip(source[1], margins, strict=True)]
        return self.plain("PAD", [source], shape, constants=[margins])

    def concatenate(self, sources, axis):
        shape, sizes = list(sources[0][1]), [source[1][axis] for source in sources]
        shape[axis] = -1 if -1 in sizes else sum(sizes)
        return self.plain("CONCATENATION", sources, shape, options("Concatenation", axis=axis))

    def activate(self, kind, source):
        lowest = int(np.iinfo(self.dtype).min)
        fixed = {"LOGISTIC": (1 / 256, lowest), "SOFTMAX": (1 / 256, lowest), "TANH": (1 / 128, lowest + 128)}
        settings = {
            "SOFTMAX": options("Softmax", beta=self.pick(1.0, 1.0, 0.3, 4.0)),
            "LEAKY_RELU": options("LeakyRelu", alpha=self.pick(0.1, 0.01, 1.5, -0.2)),
        }
        return self.plain(
            kind, [source], source[1], settings.get(kind), levels=fixed.get(kind) or self.levels(source[2])
        )

    def save(self, name, *outputs):
        self.graph.outputs = [output[0] for output in outputs]
        return builders.tflite_model(name, self.graph)


def random_model(seed, old_runtime=False):
    """Two convolutions and a dense layer, with a branch that reads the first again at the end.

    The dense layer of tflite-runtime 2.14 needs a bias, and per channel it fills only part of an output of four axes.
    """
    rng = np.random.default_rng(seed)
    resized = seed % 3 == 0
    shape = (-1, -1, -1, 3) if resized else (rng.integers(1, 3), *rng.integers(9, 14, 2), rng.integers(1, 20))
    net = Net(seed, [int(size) for size in shape], np.uint8 if seed % 4 == 0 else np.int8)

    def layer(source, may_be_valid):
        depthwise = net.pick(False, True)
        channels = source[1][3] * net.pick(1, 1, 2, 3) if depthwise else int(rng.integers(1, 30))
        kernel, stride, dilation = (rng.integers(1, most, 2).tolist() for most in (6, 4, 3))
        same = not may_be_valid or net.pick(True, False)
        return net.convolve(
            source, channels, kernel, stride, dilation, same, depthwise, activation=net.pick(0, 1, 2, 3)
        )

    first = layer(net.start, not resized)
    last = net.dense(
        layer(first, False),
        int(rng.integers(1, 40)),
        keep=net.pick(True, False),
        bias=old_runtime or seed % 2,
        one_scale=old_runtime,
    )
    return net.save(f"random{seed}.tflite", last, layer(first, False))


def random_network(seed, on_engine=False):
    """A dozen operators of any kind, each on an earlier tensor. `on_engine` keeps to those that the engine takes."""
    rng = np.random.default_rng(seed)
    sides = (-1, -1) if seed % 5 == 0 and not on_engine else rng.integers(5, 30, 2).tolist()
    net = Net(
        seed, (int(rng.integers(1, 3)), *sides, int(rng.choice([1, 3, 8, 21]))), np.uint8 if seed % 4 == 0 else np.int8
    )

    def pair(*choices):
        return net.pick(*choices), net.pick(*choices)

    def convolve(x):
        return net.convolve(
            x, net.pick(5, 8, 16, 24, 40, 96), pair(1, 1, 3), pair(1, 1, 1, 2), activation=net.pick(0, 3)
        )

    def depthwise(x):
        return net.convolve(x, x[1][3], net.pick((3, 3), pair(2, 3, 5)), pair(1, 1, 1, 2), depthwise=True)

    def residual(x):
        return net.combine("ADD", *net.pick(list, reversed)([x, net.convolve(x, x[1][3], (1, 1))]))

    def pool(x):
        window = pair(1, 2, 3, 3, 4)
        same = min(x[1][1:3]) < 4 or net.pick(True, False)
        return net.pool(net.pick("MAX_POOL_2D", "AVERAGE_POOL_2D"), x, window, pair(1, 2), same)

    def pad(x):
        return net.pad(x, [(0, 0), pair(0, 1, 3), pair(0, 1, 2), (0, 0) if on_engine else pair(0, 0, 2)])

    def activate(x):
        return net.activate(net.pick(*ACTIVATIONS), net.pick(x, x, convolve(x)))

    def broadcast(x):
        gate = net.mean(x, net.pick([1, 2], [3], [2], [0, 1]))
        other = net.pick(gate, gate, x, net.constant(()), net.constant(x[1][3:]))
        return net.combine(net.pick("ADD", "MUL"), *net.pick(list, reversed)([x, other]))

    def concatenate(x):
        other = net.activate("RELU", x) if net.dtype == np.uint8 else net.pool("MAX_POOL_2D", x, (2, 2), (1, 1))
        return net.concatenate([x, other, x][: net.pick(2, 3)], net.pick(-1, 3, 1, 2, 0))

    makers = [convolve, convolve, depthwise, residual, pool, pad] + (
        [] if on_engine else [activate, broadcast, concatenate] * 2
    )
    values = [convolve(net.start)]
    for _ in range(10):
        values.append(net.pick(*makers)(net.pick(*values[-2:], values[-1])))
    pooled = net.mean(values[-1], [1, 2])
    flat = net.plain("RESHAPE", [pooled], pooled[1][::3], constants=[[-1, pooled[1][3]]])
    return net.save(f"network{seed}.tflite", net.dense(flat, 7), *values[-2:], net.pick(*values[:-2]))


def every_value(seed):
    """Each elementwise kind on every value of a random input, and ADD and MUL on every pair of values."""
    rng = np.random.default_rng(seed)
    net = Net(seed, (1, 1, 2000, 1), (np.int8, np.uint8)[seed % 2], float(np.float32(10 ** rng.uniform(-2.7, -0.3))))
    scale, zero = net.levels(net.start[2] * net.pick(1, 1, 0.1, 7))
    others = (
        net.graph.constant("all", np.arange(256).astype(net.dtype), scale=scale, zero_point=zero),
        (256,),
        scale,
        zero,
    )
    rows = net.plain("RESHAPE", [net.start], (8, 250), constants=[[8, 250]])
    other_type = (np.uint8, np.int8)[seed % 2]
    return net.save(
        f"values{seed}.tflite",
        *(net.activate(kind, rows) for kind in ACTIVATIONS),
        *(net.combine(kind, net.start, others) for kind in ("ADD", "MUL")),
        net.plain("QUANTIZE", [rows], rows[1], levels=(net.levels(rows[2])[0], 100), dtype=other_type),
        net.plain("SQUEEZE", [net.start], (2000,), options("Squeeze")),
    )


def gated(seed):
    """Tables, ADDs and MULs of one another, as in swish. Some results have two readers, and some are outputs too."""
    net = Net(seed, (1, -1 if seed % 3 == 0 else 20, 20, 7), (np.int8, np.uint8)[seed % 2], 0.05)
    values = [net.start, net.convolve(net.start, 7)]
    for _ in range(8):
        x = net.pick(*values[:2], values[-1], values[-1])
        a, b = (net.pick(lambda x: x, *[partial(net.activate, kind) for kind in ACTIVATIONS[:4]])(x) for _ in "ab")
        b = net.pick(b, b, x, x, a, values[-1])
        result = net.combine(net.pick("ADD", "MUL"), *net.pick(list, reversed)([a, b]))
        # TANH also keeps the scales from running away.
        values += [a, result if 0.005 < result[2] < 0.2 else net.activate("TANH", result)]
    other_type = (np.uint8, np.int8)[seed % 2]
    last = net.plain("QUANTIZE", [net.activate("TANH", values[-1])], x[1], levels=(0.01, 100), dtype=other_type)
    return net.save(f"gated{seed}.tflite", last, *sorted({values[4], *values[3::4]} - {net.start}))


def padded(seed):
    """Windows behind PADs. Some PADs are no padding of theirs: too wide, of another value, or with a second reader."""
    net = Net(
        seed, ((1, 2, -1)[seed % 5 % 3], 9 + seed % 7, 20, 3 + 13 * (seed % 3)), np.uint8 if seed % 4 == 0 else np.int8
    )
    lowest = net.plain("QUANTIZE", [net.start], net.start[1], levels=(net.start[2], int(np.iinfo(net.dtype).min)))
    outputs = []
    for _ in range(8):
        kernel, stride, dilation = ((net.pick(*each), net.pick(*each)) for each in [(2, 3, 3, 5), (1, 2, 2), (1, 1, 2)])
        margins = [(net.pick(0, 1, k // 2, k - 1), net.pick(0, 1, 1, k // 2, k - 1, k + 1)) for k in kernel]
        x = net.pad(net.pick(net.start, lowest, lowest), [(0, 0), *margins, (0, net.pick(*[0] * 7, 1))])
        kind, same = (
            net.pick("CONV", "DEPTHWISE", "MAX_POOL_2D", "MAX_POOL_2D", "AVERAGE_POOL_2D"),
            not net.pick(*range(8)),
        )
        if "POOL" in kind:
            outputs.append(net.pool(kind, x, kernel, stride, same))
        else:
            outputs.append(net.convolve(x, x[1][3], kernel, stride, dilation, same, depthwise=kind == "DEPTHWISE"))
        if not net.pick(*range(5)):
            outputs.append(x if net.pick(True, False) else net.activate("RELU", x))
    return net.save(f"padded{seed}.tflite", *outputs)


def float_input():
    """With a scale of a half, every other multiple of a quarter is a tie."""
    net = Net(0, (1, 9, 9, 5))
    given = net.graph.tensor("floats", (1, 9, 9, 5), np.float32)
    net.graph.inputs = [given]
    return net.save(
        "floats.tflite",
        *(net.plain("QUANTIZE", [(given,)], (1, 9, 9, 5), levels=each) for each in ((0.5, 3), (0.0371, -128))),
    )


def small_model(name="small.tflite"):
    """A convolution, a depthwise one, a pooling and a dense layer."""
    net = Net(1, (1, 8, 8, 3))
    features = net.convolve(net.convolve(net.start, 8, stride=(2, 2)), 8, depthwise=True)
    pooled = net.graph.tensor("pooled", (1, 1, 1, 8), np.int8, scale=features[2], zero_point=features[3])
    settings = options("Pool2D", padding=1, strideW=1, strideH=1, filterWidth=4, filterHeight=4)
    net.graph.op("MAX_POOL_2D", [features[0]], [pooled], settings, version=2)
    return net.save(name, net.dense((pooled, (1, 1, 1, 8), features[2]), 5))


def rounding_edges(per_channel_dense=True):
    """Layers whose sums lie around the places where the output steps, so that a multiplier's last bits show."""
    for kind, dtype, scales in itertools.product(KINDS, (np.int8, np.uint8), (1, 64)):
        if scales > 1 and (dtype == np.uint8 or (kind == "FULLY_CONNECTED" and not per_channel_dense)):
            continue
        graph, zero = Graph(), np.iinfo(dtype).min + 128
        given, weight, out = np.float32(0.25916848), np.float32(np.full(scales, 0.0012208805)), np.float32(2352.9463)
        edges = np.rint((np.arange(-32, 32) + 0.5) * float(out) / (float(given) * float(weight[0]))).astype(np.int32)
        shape, settings = KINDS[kind]
        axis = 3 * (kind == "DEPTHWISE_CONV_2D")
        inputs = [
            graph.tensor("x", (1, 32, 32, 1), dtype, scale=given, zero_point=zero),
            graph.constant("w", np.full(shape, zero + 1, dtype), scale=weight, zero_point=zero, axis=axis),
            graph.constant("b", edges, scale=weight * given),
        ]
        graph.inputs, graph.outputs = (
            inputs[:1],
            [graph.tensor("y", (1, 32, 32, 64), dtype, scale=out, zero_point=zero)],
        )
        graph.op(kind, inputs, graph.outputs, settings, version=3)
        yield builders.tflite_model(f"{kind}-{np.dtype(dtype)}-{scales}.tflite", graph)
