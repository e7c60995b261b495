"""A row's profile by operator and by family, so that runtimes with their own words can stand side by side."""

import re
from collections import defaultdict

from edgeproof.record import Profiled
from edgeproof.result.placement import Profile, ProfiledOperator

# The first that matches the type, in lower case and without spaces or underscores. Depthwise convolutions count as
# convolutions, because ONNX has one type for both.
FAMILIES = {
    "Conversion": r"^(de|dynamic)?quantize(linear|anddequantize)?$|^fakequantize$|^convert|^cast",
    "Convolution": r"conv|winograd",
    "Matrix product": r"gemm|matmul|fullyconnected|matrixmultiply|einsum",
    "Recurrent": r"lstm|gru|rnn|svdf",
    "Attention": r"attention",
    "Pooling, reduction": r"pool|^reduce|^mean|^sum$|^argm",
    "Softmax": r"softmax",
    "Normalization": r"norm|^mvn|^lrn",
    "Resize": r"resize|upsample|interpolate",
    "Waiting, transfer": r"memcpy",
    "Layout, copy": r"reorder|transpose|reshape|squeeze|flatten|concat|split|slice|pad|copy|gather|pack|tile|expand"
    r"|tospace|todepth|shuffle|shape|identity",
    "Elementwise": r"^(qlinear)?(add|sub|mul|div|pow|sqrt|rsqrt|exp|erf|abs|neg|floor|square|max|min|where|select)"
    r"|relu|gelu|elu$|clamp|clip|sigmoid|logistic|tanh|swish|eltwise|elementwise|^subgraph$",
}


def family(kind: str) -> str:
    plain = re.sub(r"[ _]", "", kind.lower())
    return next((name for name, pattern in FAMILIES.items() if re.search(pattern, plain)), kind)


def profile(event: Profiled) -> Profile:
    operators = [
        ProfiledOperator(k.type, family(k.type), k.name, k.index, k.device, k.kernel, k.us / 1000, k.queued)
        for k in event.kernels
    ]

    def sums(key: str) -> dict[str, float]:
        found: dict[str, float] = defaultdict(float)
        for operator in operators:
            found[getattr(operator, key)] += operator.ms
        return dict(sorted(found.items(), key=lambda item: -item[1]))

    queued = any(operator.queued for operator in operators)
    return Profile(sum(operator.ms for operator in operators), queued, sums("type"), sums("family"), operators)
