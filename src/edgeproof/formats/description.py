"""The format-independent description of a model. `inspect --json` prints these fields."""

from msgspec import Struct

from edgeproof.notes import Note
from edgeproof.schema.performance import Estimate, Placement

Shape = tuple[int | None, ...]


class Normalization(Struct, frozen=True):
    """real value = (pixel - mean) / std, with pixels from 0 to 255."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    source: str
    bgr: bool = False


# The source of the normalization of an input that takes plain pixels for that reason.
BUILT_IN = "the model normalizes them itself"


class BuiltIn(Struct, frozen=True):
    """The preprocessing that a converter put before a network: perhaps a channel swap, and then (pixel - mean) / std.

    `std` is None where it was folded into the weights.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...] | None
    reverses: bool
    normalizes: bool = True


class Tensor(Struct, frozen=True):
    """An input or an output. `name` is its name in the signature where there is one, and else `tensor`."""

    name: str
    tensor: str
    dtype: str
    shape: Shape | None
    axis_names: tuple[str, ...] = ()
    scale: float | None = None
    zero_point: int = 0
    # The real values that an input can carry, where the model quantizes it at once or takes it quantized.
    real_range: tuple[float, float] | None = None
    # The lowest and highest integer that the model can use, where the graph tells.
    valid_range: tuple[int, int] | None = None
    normalization: Normalization | None = None
    # The operator that makes an output, looking through reshapes and casts.
    made_by: str | None = None
    # For an output that is a map, its keys in the model's order.
    keys: tuple[str | int, ...] = ()
    # In an .xmodel, the scale is 2 ** -fix_point.
    fix_point: int | None = None

    @property
    def shape_text(self) -> str:
        if self.shape is None:
            return "any shape"
        names = self.axis_names or ("",) * len(self.shape)
        sizes = (name or "?" if size is None else str(size) for size, name in zip(self.shape, names, strict=True))
        return f"[{', '.join(sizes)}]"


class OperatorCount(Struct, frozen=True):
    type: str
    count: int
    macs: int | None


class Refused(Struct, frozen=True):
    """Operators of one type that a target would leave to the CPU by one rule. `operators` has their indices."""

    type: str
    count: int
    operators: list[int]
    rule: str
    reason: str
    fix: str


class EdgeTpuPackage(Struct, frozen=True):
    """What a compiled Edge TPU model transfers.

    All but the cached bytes cross the link on every inference. Models compiled together share a token.
    """

    cached_bytes: int
    streamed_bytes: int
    instruction_bytes: int
    input_bytes: int
    output_bytes: int
    runtime_version: int
    compiler: str
    caching_token: str | None


class XirSubgraph(Struct, frozen=True, kw_only=True):
    """A subgraph of an .xmodel. `device` is USER (the inputs), DPU or CPU. `ops` counts constants too."""

    name: str
    device: str
    ops: int
    operators: dict[str, int]
    inputs: list[Tensor]
    outputs: list[Tensor]
    fingerprint: str | None
    dpu_name: str | None
    workload: int
    workload_on_arch: int
    weight_bytes: int
    reg_id_to_size: dict[str, int]


class XirGraph(Struct, frozen=True, kw_only=True):
    """The graph of an .xmodel.

    A workload counts a MAC as two operations; `workload_on_arch` includes the padding to the DPU's size.
    """

    name: str
    compiled: bool
    fingerprint: str | None = None
    dpu_name: str | None = None
    family: str | None = None
    isa: int | None = None
    arch: str | None = None
    options: dict[str, bool | int | str] = {}
    workload: int | None = None
    workload_on_arch: int | None = None
    weight_bytes: int | None = None
    cpu_operators: dict[str, int] = {}
    subgraphs: list[XirSubgraph] = []


class TensorType(Struct, frozen=True):
    type: str
    count: int
    bytes: int


class Gguf(Struct, frozen=True):
    """What a GGUF file's header says. `tensor_types` are the true ones, whatever the file is called."""

    architecture: str
    # Whether it predicts next tokens, as an embedding model does not.
    generates: bool
    layers: int | None
    context_length: int | None
    tokenizer: str
    tensor_types: list[TensorType]


class LoggedOperator(Struct, frozen=True):
    type: str
    count: int
    status: str
    fix: str


class CompilerLog(Struct, frozen=True, kw_only=True):
    """What the Edge TPU compiler's log says. The sizes are only in what the compiler prints, and are rounded there."""

    schema: str = "edgeproof.compiler-log/1"
    path: str
    compiler: str | None
    placement: Placement
    operators: list[LoggedOperator]
    cached_bytes: int | None
    streamed_bytes: int | None


class Model(Struct, frozen=True, kw_only=True):
    schema: str = "edgeproof.model/1"
    path: str
    format: str
    bytes: int
    hashes: dict[str, str]
    precision: str
    parameters: int | None
    macs: int | None
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[OperatorCount]
    signature: str | None = None
    signatures: list[str] = []
    subgraph: int = 0
    stateful: bool = False
    compiled_for: str | None = None
    placement: Placement | None = None
    refused: list[Refused] = []
    edgetpu: EdgeTpuPackage | None = None
    xmodel: XirGraph | None = None
    compiler_log: CompilerLog | None = None
    estimates: list[Estimate] = []
    notes: list[Note] = []
    gguf: Gguf | None = None
