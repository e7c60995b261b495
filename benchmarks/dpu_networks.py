"""The graphs of standard networks in ONNX, from their papers' tables. Weights are zeros, or only shapes."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Net:
    """Each method adds a layer, and takes and returns a tensor's name."""

    def __init__(self, size: int, real_weights: bool = False, activation: str = "Relu") -> None:
        self.size, self.real_weights, self.activation = size, real_weights, activation
        self.nodes, self.constants, self.channels = [], [], {"image": 3}

    def op(self, kind, inputs, channels=None, **attributes):
        name = f"{kind.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        self.channels[name] = channels or self.channels.get(inputs[0])
        return name

    def constant(self, values):
        self.constants.append(numpy_helper.from_array(values, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape):
        if self.real_weights:
            return self.constant(np.zeros(shape, np.float32))
        return self.op("ConstantOfShape", [self.constant(np.array(shape))])

    def act(self, x, kind=None):
        kind = self.activation if kind is None else kind
        if kind == "Relu6":
            return self.op("Clip", [x, *(self.constant(np.array(limit, np.float32)) for limit in (0, 6))])
        return self.op(kind, [x], **({"alpha": 0.1} if kind == "LeakyRelu" else {})) if kind else x

    def conv(self, x, out, kernel=1, stride=1, valid=False, act=None, groups=1):
        kernel = (kernel, kernel) if isinstance(kernel, int) else kernel
        inputs = [x, self.weights(out, self.channels[x] // groups, *kernel), self.weights(out)]
        pads = [0 if valid else size // 2 for size in kernel] * 2
        return self.act(self.op("Conv", inputs, out, strides=[stride] * 2, pads=pads, group=groups), act)

    def depthwise(self, x, kernel=3, stride=1, act=None):
        return self.conv(x, self.channels[x], kernel, stride, act=act, groups=self.channels[x])

    def pool(self, x, kernel=3, stride=2, valid=False, kind="MaxPool"):
        pads = [0 if valid else (kernel - 1) // 2] * 4
        return self.op(kind, [x], kernel_shape=[kernel] * 2, strides=[stride] * 2, pads=pads)

    def chain(self, x, *layers):
        for layer in layers:
            x = self.conv(x, *layer)
        return x

    def join(self, *parts):
        return self.op("Concat", list(parts), sum(self.channels[part] for part in parts), axis=1)

    def double(self, x):
        return self.op("Resize", [x, "", self.constant(np.array([1, 1, 2, 2], np.float32))])

    def norm(self, x):
        return self.act(self.op("BatchNormalization", [x, *(self.weights(self.channels[x]) for _ in range(4))]))

    def dense(self, x, inputs, out):
        return self.op("Gemm", [self.op("Flatten", [x]), self.weights(out, inputs), self.weights(out)], out, transB=1)

    def classify(self, x, classes=1000):
        return self.op("Softmax", [self.dense(self.op("GlobalAveragePool", [x]), self.channels[x], classes)])

    def model(self, outputs) -> onnx.ModelProto:
        image = helper.make_tensor_value_info("image", 1, [1, 3, self.size, self.size])
        names = [outputs] if isinstance(outputs, str) else outputs
        values = [helper.make_tensor_value_info(name, 1, None) for name in names]
        graph = helper.make_graph(self.nodes, "net", [image], values, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def resnet18(n, classes=1000):
    x = n.pool(n.conv("image", 64, 7, 2))
    for out in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = out // n.channels[x]
        skip = x if stride == 1 else n.conv(x, out, 1, stride, act="")
        x = n.act(n.op("Add", [n.conv(n.conv(x, out, 3, stride), out, 3, act=""), skip]))
    return n.classify(x, classes)


def resnet(n, depths=(3, 4, 6, 3), style="torch"):
    """torch strides in a stage's first 3x3, keras in its first 1x1, and slim and preact in its last block."""
    preact = style == "preact"
    x = n.pool(n.conv("image", 64, 7, 2, act="" if preact else None))
    for stage, depth in enumerate(depths):
        for block in range(depth):
            at_end = style in ("slim", "preact")
            stride = 2 if ((block == depth - 1 and stage < 3) if at_end else (block == 0 and stage > 0)) else 1
            width, y = 64 << stage, n.norm(x) if preact else x
            skip = n.conv(y, 4 * width, 1, stride, act="") if block == 0 else n.pool(x, 1, 2) if stride > 1 else x
            first = stride if style == "keras" else 1
            y = n.conv(n.chain(y, (width, 1, first), (width, 3, stride // first)), 4 * width, act="")
            x = n.act(n.op("Add", [y, skip]), "" if preact else None)
    return n.classify(n.norm(x) if preact else x)


def vgg(n, depths=(2, 2, 3, 3, 3)):
    x = "image"
    for out, depth in zip((64, 128, 256, 512, 512), depths, strict=True):
        x = n.pool(n.chain(x, *[(out, 3)] * depth), 2, 2)
    return n.dense(n.act(n.dense(n.act(n.dense(x, 512 * 49, 4096)), 4096, 4096)), 4096, 1000)


def squeezenet(n):
    x = n.conv("image", 64, 3, 2, valid=True)
    for k, width in enumerate((16, 16, 32, 32, 48, 48, 64, 64)):
        x = n.conv(n.pool(x, valid=True) if k in (0, 2, 4) else x, width)
        x = n.join(n.conv(x, 4 * width), n.conv(x, 4 * width, 3))
    return n.op("GlobalAveragePool", [n.conv(x, 1000)])


def mobilenet_v1(n, width=1.0):
    x = n.conv("image", int(32 * width), 3, 2)
    for k, out in enumerate((64, 128, 128, 256, 256, *[512] * 6, 1024, 1024)):
        x = n.conv(n.depthwise(x, 3, 2 if k in (1, 3, 5, 11) else 1), int(out * width))
    return n.classify(x)


def rounded(channels):
    found = max(8, int(channels + 4) // 8 * 8)
    return found + 8 * (found < 0.9 * channels)


def inverted(n, x, expanded, out, kernel, stride, fused="", squeezed=0, act=None):
    """A fused block has a full convolution for the depthwise one. A "late" one strides in its projection."""
    late = stride if fused == "late" else 1
    if fused:
        y = n.conv(x, expanded, kernel, stride // late)
    else:
        y = n.depthwise(x if expanded == n.channels[x] else n.conv(x, expanded, act=act), kernel, stride, act)
    if squeezed:
        gate = n.conv(n.conv(n.op("GlobalAveragePool", [y]), squeezed, act="Relu"), expanded, act="HardSigmoid")
        y = n.op("Mul", [y, gate])
    y = n.conv(y, out, 1, late, act="")
    return n.op("Add", [y, x]) if stride == 1 and out == n.channels[x] else y


# Expansion, channels, repeats, stride and kernel.
MOBILENET_V2 = [(1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 32, 3, 2, 3), (6, 64, 4, 2, 3), (6, 96, 3, 1, 3)]
MOBILENET_V2 += [(6, 160, 3, 2, 3), (6, 320, 1, 1, 3)]
EFFICIENTNET = [(1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 40, 2, 2, 5), (6, 80, 3, 2, 3), (6, 112, 3, 1, 5)]
EFFICIENTNET += [(6, 192, 4, 2, 5), (6, 320, 1, 1, 3)]
EDGE_TPU = [
    (4, 24, 1, 1, 3),
    (8, 32, 2, 2, 3),
    (8, 48, 4, 2, 3),
    (8, 96, 5, 2, 5),
    (8, 144, 4, 1, 5),
    (8, 192, 2, 2, 5),
]


def inverted_net(n, table, width=1.0, depth=1.0, fused=0, squeeze=False):
    x = n.conv("image", rounded(32 * width), 3, 2)
    for stage, (expansion, out, repeats, stride, kernel) in enumerate(table):
        for k in range(math.ceil(repeats * depth)):
            # The Edge TPU family expands its first block from that block's output width.
            inputs = rounded(out * width) if fused and stage == 0 else n.channels[x]
            step, squeezed = 1 if k else stride, inputs // 4 * squeeze
            x = inverted(
                n, x, expansion * inputs, rounded(out * width), kernel, step, "late" * (stage < fused), squeezed
            )
    return n.classify(n.conv(x, rounded(1280 * width)))


def mobilenet_v3_small(n):
    x = n.conv("image", 16, 3, 2)
    table = [(16, 16, 3, 2), (72, 24, 3, 2), (88, 24, 3, 1), (96, 40, 5, 2), (240, 40, 5, 1), (240, 40, 5, 1)]
    table += [(120, 48, 5, 1), (144, 48, 5, 1), (288, 96, 5, 2), (576, 96, 5, 1), (576, 96, 5, 1)]
    for k, row in enumerate(table):
        x = inverted(n, x, *row, squeezed=0 if k in (1, 2) else rounded(row[0] / 4), act="Relu" if k < 3 else None)
    return n.conv(n.conv(n.op("GlobalAveragePool", [n.conv(x, 576)]), 1024), 1000, act="")


def mobilenet_edge(n):
    x = inverted(n, n.conv("image", 32, 3, 2), 32, 16, 3, 1, "early")
    for stage, (out, kernel, stride) in enumerate([(32, 3, 2), (48, 3, 2), (96, 3, 2), (96, 3, 1), (160, 5, 2)]):
        for k in range(4):
            x = inverted(n, x, (4 if k else 8) * n.channels[x], out, kernel, 1 if k else stride, "early" * (stage < 2))
    return n.classify(n.conv(inverted(n, x, 1280, 192, 3, 1), 1280))


def inception_v1(n):
    x = n.pool(n.chain(n.pool(n.conv("image", 64, 7, 2)), (64,), (192, 3)))
    table = [(64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64), (192, 96, 208, 16, 48, 64)]
    table += [(160, 112, 224, 24, 64, 64), (128, 128, 256, 24, 64, 64), (112, 144, 288, 32, 64, 64)]
    table += [(256, 160, 320, 32, 128, 128), (256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)]
    for k, (a, b, c, d, e, f) in enumerate(table):
        x = n.pool(x) if k == 2 else n.pool(x, 2) if k == 7 else x
        x = n.join(n.conv(x, a), n.chain(x, (b,), (c, 3)), n.chain(x, (d,), (e, 3)), n.conv(n.pool(x, 3, 1), f))
    return n.classify(x)


def inception_v2(n):
    x = n.pool(n.conv(n.conv("image", 24, 7, 2, act="", groups=3), 64))
    x = n.pool(n.chain(x, (64,), (192, 3)))
    table = [(64, 64, 64, 64, 96, 32), (64, 64, 96, 64, 96, 64), (0, 128, 160, 64, 96, 0), (224, 64, 96, 96, 128, 128)]
    table += [(192, 96, 128, 96, 128, 128), (160, 128, 160, 128, 160, 96), (96, 128, 192, 160, 192, 96)]
    table += [(0, 128, 192, 192, 256, 0), (352, 192, 320, 160, 224, 128), (352, 192, 320, 192, 224, 128)]
    for a, b, c, d, e, f in table:
        stride = 1 if a else 2
        rest = [n.conv(x, a), n.conv(n.pool(x, 3, 1), f)] if a else [n.pool(x)]
        x = n.join(n.chain(x, (b,), (c, 3, stride)), n.chain(x, (d,), (e, 3), (e, 3, stride)), *rest)
    return n.classify(x)


ROW, COLUMN = (1, 7), (7, 1)


def branches(n, x, *paths, pooled=0):
    """With `pooled` channels from an average pool; or, with None, a strided pool as it is."""
    rest = [n.pool(x, valid=True)] if pooled is None else []
    rest += [n.conv(n.pool(x, 3, 1, kind="AveragePool"), pooled)] if pooled else []
    return n.join(*(n.chain(x, *path) for path in paths), *rest)


def forked(n, x, out):
    return n.join(n.conv(x, out, (1, 3)), n.conv(x, out, (3, 1)))


def inception_stem(n):
    x = n.pool(n.chain("image", (32, 3, 2, True), (32, 3, 1, True), (64, 3)), valid=True)
    return n.pool(n.chain(x, (80,), (192, 3, 1, True)), valid=True)


def inception_v3(n):
    x = inception_stem(n)
    for pooled in (32, 64, 64):
        x = branches(n, x, [(64,)], [(48,), (64, 5)], [(64,), (96, 3), (96, 3)], pooled=pooled)
    x = branches(n, x, [(384, 3, 2, True)], [(64,), (96, 3), (96, 3, 2, True)], pooled=None)
    for c in (128, 160, 160, 192):
        long = [(c,), (c, COLUMN), (c, ROW), (c, COLUMN), (192, ROW)]
        x = branches(n, x, [(192,)], [(c,), (c, ROW), (192, COLUMN)], long, pooled=192)
    long = [(192,), (192, ROW), (192, COLUMN), (192, 3, 2, True)]
    x = branches(n, x, [(192,), (320, 3, 2, True)], long, pooled=None)
    for _ in range(2):
        forks = forked(n, n.conv(x, 384), 384), forked(n, n.chain(x, (448,), (384, 3)), 384)
        x = n.join(branches(n, x, [(320,)], pooled=192), *forks)
    return n.classify(x)


def inception_v4(n):
    x = branches(n, n.chain("image", (32, 3, 2, True), (32, 3, 1, True), (64, 3)), [(96, 3, 2, True)], pooled=None)
    x = branches(n, x, [(64,), (96, 3, 1, True)], [(64,), (64, ROW), (64, COLUMN), (96, 3, 1, True)])
    x = branches(n, x, [(192, 3, 2, True)], pooled=None)
    for _ in range(4):
        x = branches(n, x, [(96,)], [(64,), (96, 3)], [(64,), (96, 3), (96, 3)], pooled=96)
    x = branches(n, x, [(384, 3, 2, True)], [(192,), (224, 3), (256, 3, 2, True)], pooled=None)
    for _ in range(7):
        long = [(192,), (192, COLUMN), (224, ROW), (224, COLUMN), (256, ROW)]
        x = branches(n, x, [(384,)], [(192,), (224, ROW), (256, COLUMN)], long, pooled=128)
    long = [(256,), (256, ROW), (320, COLUMN), (320, 3, 2, True)]
    x = branches(n, x, [(192,), (192, 3, 2, True)], long, pooled=None)
    for _ in range(3):
        forks = forked(n, n.conv(x, 384), 256), forked(n, n.chain(x, (384,), (448, (3, 1)), (512, (1, 3))), 256)
        x = n.join(branches(n, x, [(256,)], pooled=256), *forks)
    return n.classify(x)


def inception_resnet_v2(n):
    def residuals(x, count, *paths):
        for _ in range(count):
            x = n.act(n.op("Add", [n.conv(branches(n, x, *paths), n.channels[x], act=""), x]))
        return x

    x = branches(n, inception_stem(n), [(96,)], [(48,), (64, 5)], [(64,), (96, 3), (96, 3)], pooled=64)
    x = residuals(x, 10, [(32,)], [(32,), (32, 3)], [(32,), (48, 3), (64, 3)])
    x = branches(n, x, [(384, 3, 2, True)], [(256,), (256, 3), (384, 3, 2, True)], pooled=None)
    x = residuals(x, 20, [(192,)], [(128,), (160, ROW), (192, COLUMN)])
    paths = [(256,), (384, 3, 2, True)], [(256,), (288, 3, 2, True)], [(256,), (288, 3), (320, 3, 2, True)]
    x = residuals(branches(n, x, *paths, pooled=None), 10, [(192,)], [(192,), (224, (1, 3)), (256, (3, 1))])
    return n.classify(n.conv(x, 1536))


def five(n, x, width):
    return n.chain(x, *[(width,), (2 * width, 3)] * 2, (width,))


def yolo_v4(n):
    x, taps = n.conv("image", 32, 3), []
    for out, repeats in ((64, 1), (128, 2), (256, 8), (512, 8), (1024, 4)):
        x, half = n.conv(x, out, 3, 2), max(out // 2, 64)
        side, x = n.conv(x, half), n.conv(x, half)
        for _ in range(repeats):
            x = n.op("Add", [n.chain(x, (out // 2,), (half, 3)), x])
        x = n.conv(n.join(n.conv(x, half), side), out)
        taps.append(x)
    x = n.chain(x, (512,), (1024, 3), (512,))
    top = n.chain(n.join(*(n.pool(x, size, 1) for size in (13, 9, 5)), x), (512,), (1024, 3), (512,))
    middle = five(n, n.join(n.double(n.conv(top, 256)), n.conv(taps[3], 256)), 256)
    heads = [five(n, n.join(n.double(n.conv(middle, 128)), n.conv(taps[2], 128)), 128)]
    for width, side in ((256, middle), (512, top)):
        heads.append(five(n, n.join(n.conv(heads[-1], width, 3, 2), side), width))
    return [n.conv(n.conv(head, 2 * n.channels[head], 3), 255, act="") for head in heads]


def yolo_v3(n):
    x, taps, outputs = n.conv("image", 32, 3), [], []
    for out, repeats in ((64, 1), (128, 2), (256, 8), (512, 8), (1024, 4)):
        x = n.conv(x, out, 3, 2)
        for _ in range(repeats):
            x = n.op("Add", [n.chain(x, (out // 2,), (out, 3)), x])
        taps.append(x)
    for width in (512, 256, 128):
        tap = taps.pop()
        if width < 512:
            x = n.join(n.double(n.conv(x, width)), tap)
        x = five(n, x, width)
        outputs.append(n.conv(n.conv(x, 2 * width, 3), 75, act=""))
    return outputs


def build(size: int, graph: Callable, activation: str = "Relu", real_weights: bool = False, **options):
    net = Net(size, real_weights, activation)
    return net.model(graph(net, **options))


edge_tpu = partial(build, graph=inverted_net, table=EDGE_TPU, fused=3)
# By the name in AMD's model zoo: the family, whose members are left out of a fit together, and the builder.
NETWORKS: dict[str, tuple[str, Callable[..., onnx.ModelProto]]] = {
    "pt_vehicle-type-classification_CarBodyStyle_224_224_3.64G": (
        "ResNet-18",
        partial(build, 224, resnet18, classes=7),
    ),
    "pt_resnet50_imagenet_224_224_8.2G": ("ResNet", partial(build, 224, resnet)),
    "tf_resnetv1_50_imagenet_224_224_6.97G": ("ResNet", partial(build, 224, resnet, style="slim")),
    "tf2_resnet50_imagenet_224_224_7.76G": ("ResNet", partial(build, 224, resnet, style="keras")),
    "tf_resnetv2_50_imagenet_299_299_13.1G": ("ResNet", partial(build, 299, resnet, style="preact")),
    "tf_vgg16_imagenet_224_224_30.96G": ("VGG", partial(build, 224, vgg)),
    "pt_squeezenet_imagenet_224_224_703.5M": ("SqueezeNet", partial(build, 224, squeezenet)),
    "tf_inceptionv1_imagenet_224_224_3G": ("Inception v1", partial(build, 224, inception_v1)),
    "tf_inceptionv2_imagenet_224_224_3.88G": ("Inception v2", partial(build, 224, inception_v2)),
    "tf_inceptionv3_imagenet_299_299_11.45G": ("Inception v3", partial(build, 299, inception_v3)),
    "tf_inceptionv4_imagenet_299_299_24.55G": ("Inception v4", partial(build, 299, inception_v4)),
    "tf_inceptionresnetv2_imagenet_299_299_26.35G": ("Inception-ResNet", partial(build, 299, inception_resnet_v2)),
    "tf_mobilenetv1_1.0_imagenet_224_224_1.14G": ("MobileNet v1", partial(build, 224, mobilenet_v1, "Relu6")),
    "tf_mobilenetv1_0.25_imagenet_128_128_27M": ("MobileNet v1", partial(build, 128, mobilenet_v1, width=0.25)),
    "tf_mobilenetv2_1.0_imagenet_224_224_602M": ("MobileNet v2", partial(build, 224, inverted_net, table=MOBILENET_V2)),
    "tf2_mobilenetv3_imagenet_224_224_132M": ("MobileNet v3", partial(build, 224, mobilenet_v3_small, "HardSwish")),
    "tf2_Efficientnet-lite_imagenet_224_224_0.77G": ("Lite", partial(build, 224, inverted_net, table=EFFICIENTNET)),
    "tf2_efficientnet-b0_imagenet_224_224_0.36G": (
        "EfficientNet",
        partial(build, 224, inverted_net, "HardSwish", table=EFFICIENTNET, squeeze=True),
    ),
    "tf_efficientnet-edgetpu-S_imagenet_224_224_4.72G": ("EdgeTPU", partial(edge_tpu, 224)),
    "tf_efficientnet-edgetpu-M_imagenet_240_240_7.34G": ("EdgeTPU", partial(edge_tpu, 240, depth=1.1)),
    "tf_efficientnet-edgetpu-L_imagenet_300_300_19.36G": ("EdgeTPU", partial(edge_tpu, 300, width=1.2, depth=1.4)),
    "tf_mobilenetEdge1.0_imagenet_224_224_990M": ("MobileNet Edge", partial(build, 224, mobilenet_edge)),
    "tf_yolov4_coco_416_416_60.3G": ("YOLOv4", partial(build, 416, yolo_v4, "LeakyRelu")),
    "tf_yolov3_voc_416_416_65.63G": ("YOLOv3", partial(build, 416, yolo_v3, "LeakyRelu")),
}
