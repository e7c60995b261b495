"""Seeded quantized TFLite models."""

import itertools

import builders
import numpy as np

from edgeproof.microbench.tflite_writer import Graph, options

STEPS = {"strideH": 1, "strideW": 1, "dilationHFactor": 1, "dilationWFactor": 1}
KINDS = {  # the filter's shape and the options of a layer from 1 channel to 64
    "CONV_2D": ((64, 1, 1, 1), options("Conv2D", **STEPS)),
    "DEPTHWISE_CONV_2D": ((1, 1, 1, 64), options("DepthwiseConv2D", depthMultiplier=64, **STEPS)),
    "FULLY_CONNECTED": ((64, 1), options("FullyConnected", keepNumDims=True)),
}


class Net:
    """Builds layer by layer. A value is a tensor's index, its shape, its scale and its zero point."""

    def __init__(self, seed, shape, dtype=np.int8):
        self.rng, self.graph, self.dtype, self.count = np.random.default_rng(seed), Graph(), dtype, 0
        self.start = self.value(shape, 0.02)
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
