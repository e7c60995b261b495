"""The demo CNN in plain NumPy: unpadded 3x3 convolutions with ReLU, a global mean and a dense layer."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]

# Without it the logits grow into the hundreds, and one int8 step then moves a probability by a half.
LABEL_SMOOTHING = 0.05

KERNEL = 3
CHANNELS_AND_STRIDES = ((16, 2), (32, 2), (48, 1), (64, 1))


@dataclass
class Convolution:
    weights: Floats  # [out, height, width, in], as TFLite stores them
    bias: Floats
    stride: int

    def forward(self, inputs: Floats) -> Floats:
        count, side = inputs.shape[0], self.output_side(inputs.shape[1])
        sums = self._patches(inputs) @ self.weights.reshape(len(self.bias), -1).T + self.bias
        return np.maximum(sums, 0).reshape(count, side, side, -1)

    def output_side(self, input_side: int) -> int:
        return (input_side - KERNEL) // self.stride + 1

    def parameter_gradients(self, inputs: Floats, sum_gradient: Floats) -> list[Floats]:
        rows = sum_gradient.reshape(-1, len(self.bias))
        return [(rows.T @ self._patches(inputs)).reshape(self.weights.shape), rows.sum(axis=0)]

    def input_gradient(self, inputs: Floats, sum_gradient: Floats) -> Floats:
        rows = sum_gradient.reshape(-1, len(self.bias))
        span = self.stride * sum_gradient.shape[1]
        gradient = np.zeros_like(inputs)
        for y, x in np.ndindex(KERNEL, KERNEL):
            touched = gradient[:, y : y + span : self.stride, x : x + span : self.stride]
            touched += (rows @ self.weights[:, y, x]).reshape(touched.shape)
        return gradient

    def _patches(self, inputs: Floats) -> Floats:
        windows = sliding_window_view(inputs, (KERNEL, KERNEL), axis=(1, 2))
        strided = windows[:, :: self.stride, :: self.stride]
        return strided.transpose(0, 1, 2, 4, 5, 3).reshape(-1, self.weights[0].size)


@dataclass
class Activations:
    maps: list[Floats]  # the input, then each convolution's output
    pooled: Floats
    logits: Floats


@dataclass
class Network:
    convolutions: list[Convolution]
    dense_weights: Floats  # [classes, channels]
    dense_bias: Floats

    def parameters(self) -> list[Floats]:
        arrays = [array for layer in self.convolutions for array in (layer.weights, layer.bias)]
        return [*arrays, self.dense_weights, self.dense_bias]

    def forward(self, images: Floats) -> Activations:
        maps = [images]
        for layer in self.convolutions:
            maps.append(layer.forward(maps[-1]))
        pooled = maps[-1].mean(axis=(1, 2))
        return Activations(maps, pooled, pooled @ self.dense_weights.T + self.dense_bias)

    def gradients(self, activations: Activations, labels: NDArray[np.int64]) -> list[Floats]:
        """The gradients of the mean cross-entropy, in the order of `parameters`."""
        logit_gradient = softmax(activations.logits)
        logit_gradient -= LABEL_SMOOTHING / logit_gradient.shape[1]
        logit_gradient[np.arange(len(labels)), labels] -= 1 - LABEL_SMOOTHING
        logit_gradient /= len(labels)
        gradients: list[Floats] = [logit_gradient.T @ activations.pooled, logit_gradient.sum(axis=0)]

        maps = activations.maps
        map_gradient = (logit_gradient @ self.dense_weights)[:, None, None] / maps[-1].shape[1] ** 2
        for index, layer in reversed(list(enumerate(self.convolutions))):
            sum_gradient = map_gradient * (maps[index + 1] > 0)
            gradients = layer.parameter_gradients(maps[index], sum_gradient) + gradients
            if index > 0:
                map_gradient = layer.input_gradient(maps[index], sum_gradient)
        return gradients


def softmax(logits: Floats) -> Floats:
    powers: Floats = np.exp(logits - logits.max(axis=1, keepdims=True))
    powers /= powers.sum(axis=1, keepdims=True)
    return powers


def untrained_network(classes: int, rng: np.random.Generator) -> Network:
    convolutions = []
    previous = 3
    for channels, stride in CHANNELS_AND_STRIDES:
        weights = _he_normal((channels, KERNEL, KERNEL, previous), rng)
        convolutions.append(Convolution(weights, np.zeros(channels, np.float32), stride))
        previous = channels
    # Colour says nothing about the class, so the first filters start out blind to flat areas.
    convolutions[0].weights -= convolutions[0].weights.mean(axis=(1, 2), keepdims=True)
    return Network(convolutions, _he_normal((classes, previous), rng), np.zeros(classes, np.float32))


def _he_normal(shape: tuple[int, ...], rng: np.random.Generator) -> Floats:
    return rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape).astype(np.float32)
