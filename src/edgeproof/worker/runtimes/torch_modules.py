"""Loads a PyTorch source as a module from tensors to tensors, for the runtime and for the exporter.

A source has a `kind` (transformers, timm, pt2 or script) and a `path`. A script also has its `function`, and an image
model may have the `image_size` of its processor, as the height and the width.
"""

from __future__ import annotations

import hashlib
import importlib
import inspect
import json
import os
import random
import re
import sys
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch.utils import _pytree as pytree

from .. import functions, missing
from ..messages import Array, Opaque
from . import torch_cache

BATCH, SEQUENCE = "batch_size", "sequence_length"
# For each input, the names of its dynamic axes by their numbers.
Axes = Dict[str, Dict[int, str]]
OWN_SCRIPT = "Write a function that returns the module and example inputs, and give it as FILE.py:NAME."
SCRIPT_FORM = "End it with a line such as: return model, (torch.randn(1, 3, 224, 224),)"
# What a model of transformers gives beside the answers of its head.
INNER_OUTPUTS = re.compile(r"hidden_state|attentions|past_key|loss|pooler_output|extract_features|intermediate|cache")
TOKENS, AUDIO_SAMPLES, IMAGE_SIZE = 16, 16000, (256, 320)


class Unloadable(ValueError):
    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem} {fix}")
        self.problem, self.fix = problem, fix


class Flat(torch.nn.Module):  # type: ignore[misc]
    """A module that takes its inputs in order, and returns a tuple of tensors."""

    def __init__(self, module: Any, call: Callable[..., dict[str, Any]], example: dict[str, Any], axes: Axes) -> None:
        super().__init__()
        self.model, self._call, self.example, self.axes = module, call, example, axes
        self.training = False
        # Whether the axes are only a guess, which must prove itself.
        self.guessed = False
        # The parameters that the checkpoint lacks, and the checkpoint's that the model has no place for.
        self.absent: list[str] = []
        self.unused: list[str] = []
        self.only_encoder = False

    def train(self, mode: bool = True) -> Flat:
        """Do nothing. Exporters call this, and the module of a .pt2 file refuses it."""
        return self

    def named(self, *inputs: Any) -> dict[str, Any]:
        return self._call(self.model, *inputs)

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        return tuple(self.named(*inputs).values())


def import_libraries(source: Opaque) -> Any:
    """Import what the source needs beside PyTorch. Return the class of a model of transformers."""
    if source["kind"] in ("transformers", "timm"):
        # All its files are here, and nothing in its configuration may fetch more.
        os.environ["HF_HUB_OFFLINE"] = "1"
        library = importlib.import_module(source["kind"])
    if source["kind"] == "pt2":
        importlib.import_module("torch._export.serde.serialize")
    if source["kind"] != "transformers":
        return None
    name = _config(source)["architectures"][0]
    found: Any = getattr(library, name, None)
    is_model = inspect.isclass(found) and issubclass(found, library.PreTrainedModel)
    if not is_model:
        raise Unloadable(
            f"transformers {library.__version__} has no model {name}.", missing.packages("transformers", upgrade=True)
        )
    # sentence-transformers saves the encoder alone, and may leave the class of its pretraining in config.json.
    if name.endswith("ForMaskedLM") and not _has_prefix(source, found.base_model_prefix):
        return library.MODEL_MAPPING[found.config_class]
    return found


def _has_prefix(source: Opaque, prefix: str) -> bool:
    """Return whether the checkpoint is of a model with a head, which saves its encoder's weights under this name."""
    from safetensors import safe_open

    names = [name for file in Path(source["path"]).glob("*.safetensors") for name in safe_open(file, "pt").keys()]  # noqa: SIM118
    return any(name.startswith(prefix + ".") for name in names)


def load(source: Opaque, eager_attention: bool = False) -> Flat:
    """Build the module, in evaluation mode and on the CPU. Raises Unloadable."""
    threads = torch.get_num_threads()
    # Weights that are drawn or computed must come out the same in every process.
    torch.set_num_threads(1)
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    try:
        if source["kind"] == "transformers":
            return _transformers(source, eager_attention)
        return {"timm": _timm, "pt2": _pt2, "script": _script}[source["kind"]](source)
    except (Unloadable, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise explained(error, source) from None
    finally:
        torch.set_num_threads(threads)


def explained(error: BaseException, source: Opaque) -> Unloadable:
    """Return an error of the user's code or of a library as a problem with its fix."""
    said = functions.failure_of(error)["error"] if source["kind"] == "script" else f"{type(error).__name__}: {error}"
    problem = " ".join(said.split())[:300].rstrip(".") + "."
    if not any(isinstance(each, ImportError) for each in (error, error.__cause__)):
        fixes = {"script": "Check that Python runs it.", "pt2": "Save it again with this version of PyTorch."}
        return Unloadable(problem, fixes.get(source["kind"], OWN_SCRIPT))
    wanted = re.search(r"\b(timm|torchvision|transformers|scipy)\b", f"{error} {error.__cause__}")
    if wanted:
        return Unloadable(f"It needs {wanted[1]}, which {sys.executable} cannot import.", missing.packages(wanted[1]))
    return Unloadable(problem, f"It ran in {sys.executable}. Name another interpreter in EDGEPROOF_TORCH_PYTHON.")


def _config(source: Opaque) -> dict[str, Any]:
    return dict(json.loads(Path(source["path"], "config.json").read_bytes()))


# transformers and timm


def _transformers(source: Opaque, eager_attention: bool) -> Flat:
    model_class = import_libraries(source)
    fused = getattr(model_class, "_supports_sdpa", False) and not eager_attention
    # Version 4.56 renamed the argument.
    old = tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2])) < (4, 56)
    model, report = model_class.from_pretrained(
        source["path"],
        use_safetensors=True,
        local_files_only=True,
        trust_remote_code=False,
        output_loading_info=True,
        # Always named, since a configuration may name code on the hub here.
        attn_implementation="sdpa" if fused else "eager",
        **{"torch_dtype" if old else "dtype": torch.float32},
    )
    model.eval()
    absent = _poison(model, report["missing_keys"])
    config, name = model.config, model_class.__name__
    takes_decoder_ids = "decoder_input_ids" in inspect.signature(model.forward).parameters
    only_encoder = takes_decoder_ids and (model.can_generate() or name.endswith("Model"))
    main_input = model.main_input_name
    if only_encoder:
        model, config = model.get_encoder(), getattr(config, "encoder", config)
    parameters = inspect.signature(model.forward).parameters
    cached = torch_cache.wrapped(model) if name.endswith(("ForCausalLM", "LMHeadModel")) else None
    if cached:
        flat = Flat(model, *cached)
        flat.absent, flat.unused = absent, sorted(report["unexpected_keys"])
        return flat
    example, axes = _example(main_input, parameters, config, source)
    options = {"use_cache": False} if "use_cache" in parameters else {}

    def call(module: Any, *inputs: Any) -> dict[str, Any]:
        given = module(**dict(zip(example, inputs)), **options, return_dict=True)
        tensors = {key: value for key, value in given.items() if isinstance(value, torch.Tensor)}
        head = {key: value for key, value in tensors.items() if not INNER_OUTPUTS.search(key)}
        return head or {key: tensors[key] for key in tensors if key == "last_hidden_state"} or tensors

    flat = Flat(model, call, example, axes)
    flat.absent, flat.unused, flat.only_encoder = absent, sorted(report["unexpected_keys"]), only_encoder
    return flat


def _poison(model: Any, names: Sequence[str]) -> list[str]:
    """Fill the weights that the checkpoint lacks with NaN, so that no answer can come from random ones."""
    state = model.state_dict()
    absent = sorted(name for name in names if name in state and state[name].is_floating_point())
    for name in absent:
        state[name].fill_(float("nan"))
    return absent


def _example(name: str, parameters: Mapping[str, Any], config: Any, source: Opaque) -> tuple[dict[str, Any], Axes]:
    """Return example inputs for a model of transformers, and the axes that it may leave dynamic."""
    if {"input_ids", "pixel_values"} <= parameters.keys() and not hasattr(config, "vocab_size"):
        raise Unloadable("It takes both text and images.", OWN_SCRIPT)
    if name == "input_ids":
        tokens = _tokens(parameters, config)
        return tokens, {key: {0: BATCH, 1: SEQUENCE} for key in tokens}
    shape: tuple[int, ...]
    axes = {0: BATCH}
    if name == "pixel_values":
        size = source.get("image_size")
        if not size:
            axes.update({2: "height", 3: "width"})
            size = getattr(config, "image_size", None) or IMAGE_SIZE
        shape = (getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
    elif name == "input_features" and hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        shape = (config.num_mel_bins, 2 * config.max_source_positions)
    elif name == "input_values" and hasattr(config, "num_mel_bins"):
        shape = (config.max_length, config.num_mel_bins)
    elif name == "input_values":
        shape, axes[1] = (AUDIO_SAMPLES,), "num_samples"
    else:
        raise Unloadable(f"The shape of its input {name} is not known.", OWN_SCRIPT)
    return {name: torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))}, {name: axes}


def _tokens(parameters: Mapping[str, Any], config: Any) -> dict[str, Any]:
    count = min(TOKENS, (getattr(config, "max_position_embeddings", 0) or 2 * TOKENS) // 2)
    count = count if count > 1 else TOKENS
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(config.vocab_size // 4, config.vocab_size * 3 // 4, (1, count), generator=generator)
    end = getattr(config, "eos_token_id", None)
    if isinstance(end, int) and 0 <= end < config.vocab_size:  # BART's classifiers read their answer there.
        ids[:, -1] = end
    found = {"input_ids": ids}
    if "attention_mask" in parameters:
        found["attention_mask"] = torch.ones_like(ids)
    if "token_type_ids" in parameters and getattr(config, "type_vocab_size", 0) > 1:
        found["token_type_ids"] = torch.zeros_like(ids)
    return found


def _timm(source: Opaque) -> Flat:
    import_libraries(source)
    import timm
    from safetensors.torch import load_file

    config = _config(source)
    # Older files are the settings themselves.
    settings, name = config.get("pretrained_cfg", config), config["architecture"]
    if ":" in name or not timm.is_model(name):
        raise Unloadable(f"timm {timm.__version__} has no model {name}.", missing.packages("timm", upgrade=True))
    arguments = {key: config[key] for key in ("num_classes", "global_pool") if key in config}
    arguments.update(config.get("model_args", {}))
    if any(key.startswith(("checkpoint", "pretrained")) for key in arguments):
        raise Unloadable("Its configuration names weights in another file.", OWN_SCRIPT)
    shape = settings.get("input_size", (3, 224, 224))
    sized = {key: settings[key] for key in ("input_size", "fixed_input_size") if key in settings}
    model = timm.create_model(name, pretrained=False, pretrained_cfg_overlay=sized, **arguments).eval()
    state = {}
    for file in source["weights"]:
        state.update(load_file(os.path.join(source["path"], file)))
    model.load_state_dict(state, strict=True)
    output = "logits" if getattr(model, "num_classes", 1) else "features"
    example = {"pixel_values": torch.randn(1, *shape)}
    return Flat(model, lambda module, pixels: {output: module(pixels)}, example, {"pixel_values": {0: BATCH}})


# The sources that run the user's code


def _script(source: Opaque) -> Flat:
    script, name = Path(source["path"]), source["function"]
    # As when it is run by itself. Its neighbours stay in reach, since `forward` may import too.
    sys.argv = [str(script)]
    sys.path.insert(0, str(script.parent))
    try:
        made = functions.load(str(script), name)()
    except functions.NoFunction as error:
        others = ", ".join(error.args[0][:8]) or "none"
        raise Unloadable(f"{script.name} has no function {name}.", f"Its functions: {others}.") from None
    if not (isinstance(made, (tuple, list)) and len(made) in (2, 3) and isinstance(made[0], torch.nn.Module)):
        raise Unloadable(f"It returned {type(made).__name__}, and not a module with example inputs.", SCRIPT_FORM)
    module, given = made[0].cpu().eval(), made[1]
    by_name = hasattr(given, "keys")
    args = () if by_name else tuple(given) if isinstance(given, (tuple, list)) else (given,)
    flat = _flattened(module, args, dict(given) if by_name else {}, _parameter_names(module))
    if len(made) == 3:
        flat.axes = _stated_axes(made[2], flat.example)
    elif len({value.shape[0] if value.dim() > 1 else None for value in flat.example.values()} | {None}) == 2:
        flat.axes, flat.guessed = {key: {0: BATCH} for key, value in flat.example.items() if value.dim() > 1}, True
    return flat


def _parameter_names(module: Any) -> list[str]:
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except (TypeError, ValueError):  # TorchScript
        return []
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def _stated_axes(stated: Any, example: dict[str, Any]) -> Axes:
    try:
        axes = {key: {range(example[key].dim())[k]: str(v) for k, v in each.items()} for key, each in stated.items()}
    except (AttributeError, LookupError, TypeError):
        form = {next(iter(example)): {0: BATCH}}
        problem = f"Its third result does not name axes of its inputs, which are {', '.join(example)}."
        raise Unloadable(problem, f"Write the dynamic axes as {form}.") from None
    sizes = {(name, example[key].shape[axis]) for key, each in axes.items() for axis, name in each.items()}
    if len(sizes) > len(dict(sizes)):
        raise Unloadable("Axes of one name differ in size in its example.", "Give each its own name.")
    return axes


def _pt2(source: Opaque) -> Flat:
    program = torch.export.load(source["path"])
    nodes = {node.name: node for node in program.graph.nodes if node.op == "placeholder"}
    specs = [each for each in program.graph_signature.input_specs if each.kind.name == "USER_INPUT"]
    traced = [nodes[each.arg.name].meta.get("val") for each in specs]
    if not program.example_inputs:
        raise Unloadable("It was saved without example inputs.", "Save it again as torch.export.export returns it.")
    args, kwargs = program.example_inputs
    module = program.module()
    flat = _flattened(module, args, kwargs, _parameter_names(module))
    names: dict[str, str] = {}
    tensors = [each for each in traced if isinstance(each, torch.Tensor)]
    for (key, value), tensor in zip(flat.example.items(), tensors):
        for axis, size in enumerate(tensor.shape):
            if not str(size).isdigit():
                # The file keeps only symbols, such as s77.
                usual = _usual_axis_name(value, axis)
                name = usual if usual and usual not in names.values() else f"{key}_size_{axis}"
                flat.axes.setdefault(key, {})[axis] = names.setdefault(str(size), name)
    return flat


def _usual_axis_name(value: Any, axis: int) -> str:
    if axis == 0 and value.dim() > 1:
        return BATCH
    if value.dim() == 4 and axis > 1 and value.shape[1] in (1, 3):
        return ("height", "width")[axis - 2]
    return SEQUENCE if value.dim() == 2 and not value.is_floating_point() else ""


def _flattened(module: Any, args: Sequence[Any], kwargs: dict[str, Any], names: list[str]) -> Flat:
    """Wrap a module whose inputs and outputs may be nested. Inputs that are no tensors keep the example's values."""
    leaves, structure = pytree.tree_flatten((tuple(args), kwargs))
    leaves = [torch.from_numpy(each) if isinstance(each, np.ndarray) else each for each in leaves]
    places = [k for k, each in enumerate(leaves) if isinstance(each, torch.Tensor)]
    if not places:
        raise Unloadable("Its example inputs hold no tensor.", SCRIPT_FORM)
    called = [names[k] if k < len(names) else f"input_{k}" for k in range(len(args))]
    labels = []
    for name, value in (*zip(called, args), *kwargs.items()):
        count = len(pytree.tree_flatten(value)[0])
        labels += [name] if count == 1 else [f"{name}_{k}" for k in range(count)]
    example = {labels[k]: leaves[k].detach().cpu() for k in places}

    def call(inner: Any, *inputs: Any) -> dict[str, Any]:
        given = dict(zip(places, inputs))
        positional, named = pytree.tree_unflatten([given.get(k, each) for k, each in enumerate(leaves)], structure)
        found: dict[str, Any] = {}
        for name, value in _named_tensors(inner(*positional, **named), ""):
            while name in example or name in found:  # In ONNX, inputs and outputs share their names.
                name += "_out"
            found[name] = value
        return found

    return Flat(module, call, example, {})


def _named_tensors(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        yield name or "output", value
    elif isinstance(value, Mapping) or hasattr(value, "_asdict") or hasattr(value, "__dataclass_fields__"):
        items = value._asdict() if hasattr(value, "_asdict") else value if isinstance(value, Mapping) else vars(value)
        for key, each in items.items():
            yield from _named_tensors(each, f"{name}_{key}" if name else str(key))
    elif isinstance(value, (tuple, list)):
        for k, each in enumerate(value):
            yield from _named_tensors(each, name if len(value) == 1 else f"{name or 'output'}_{k}")


# Values


def as_tensors(arrays: Sequence[Array]) -> list[Any]:
    """Return contiguous copies, since a module may write to its inputs."""
    return [torch.from_numpy(np.array(each, order="C")) for each in arrays]


def as_array(tensor: Any) -> Array:
    tensor = tensor.detach()
    return np.asarray((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy())


def held_tensors(flat: Flat) -> dict[str, Any]:
    """Return every tensor that the module holds, registered or not. One that is shared comes once."""
    held = {**flat.model.state_dict(keep_vars=True), **dict(flat.model.named_buffers())}
    for prefix, module in flat.model.named_modules():
        held.update({f"{prefix}.{key}": each for key, each in vars(module).items() if isinstance(each, torch.Tensor)})
    tensors = dict(each for name in sorted(held) for each in _named_tensors(held[name], name))
    return dict({id(tensor): (name, tensor) for name, tensor in tensors.items()}.values())


def weights_digest(flat: Flat) -> str:
    digest = hashlib.sha256()
    for name, tensor in held_tensors(flat).items():
        plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(np.ascontiguousarray(as_array(plain.cpu())).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def require_weights(flat: Flat, digest: str) -> None:
    if weights_digest(flat) != digest:
        raise Unloadable(
            "The module has other weights than when it was first loaded.",
            "Keep its files unchanged during the run, and give any random generator of its own a seed.",
        )


# Watching an inference

HEAVY = re.compile(r"conv(olution|[123]d|_transpose)|linear|matmul|^(add|badd)?b?mm$|attention|rnn|lstm|gru|encoder_l")
DRAWS = re.compile(r"rand|bernoulli|normal|uniform|multinomial|native_dropout|poisson|exponential")
SIZES_FROM_VALUES = re.compile(r"nonzero|masked_select|_?unique|nms")


class Observed:
    """The operators of one inference, without those that only make a view."""

    def __init__(self, flat: Flat, inputs: Sequence[Any]) -> None:
        from torch.utils._python_dispatch import TorchDispatchMode

        self.operators: list[str] = []
        # The precision of each convolution or matrix product.
        self.kernels: list[str] = []
        # By the input's number, the rows of the smallest table that it indexes.
        self.table_rows: dict[int, int] = {}
        self.sizes_from_values = False
        self._inputs = [_address(each) for each in inputs]
        self._writers: dict[int, int] = {}
        record = self._record

        class Watch(TorchDispatchMode):  # type: ignore[misc]
            supports_higher_order_operators = True  # Such as torch.cond.

            @classmethod
            def ignore_compile_internals(cls) -> bool:
                return True

            def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                result = operator(*args, **(kwargs or {}))
                if not getattr(operator, "is_view", False):
                    record(operator, args, result)
                return result

        with torch.no_grad(), Watch():
            self.outputs = flat.named(*inputs)
        # For each output, the number of the operator that wrote it, or -1.
        self.makers = [self._writers.get(_address(each), -1) for each in self.outputs.values()]

    @property
    def random(self) -> list[str]:
        return sorted(set(filter(DRAWS.match, self.operators)))

    def _record(self, operator: Any, args: Any, result: Any) -> None:
        name = operator.__name__.partition(".")[0]
        if name == "_unsafe_view":
            return
        self.operators.append(name)
        results = [each for _, each in _named_tensors(result, "")]
        for each in results:
            self._writers[_address(each)] = len(self.operators) - 1
        if HEAVY.search(name) and "upsample" not in name and results:
            quantized = operator.namespace == "quantized" and "fp16" not in name
            self.kernels.append("int8" if quantized or results[0].is_quantized else precision_name(results[0].dtype))
        masks = name == "index" and any(each is not None and each.dtype == torch.bool for each in args[1])
        self.sizes_from_values |= masks or bool(SIZES_FROM_VALUES.match(name))
        if name == "embedding" and _address(args[1]) in self._inputs:
            number = self._inputs.index(_address(args[1]))
            self.table_rows[number] = min(len(args[0]), self.table_rows.get(number, len(args[0])))


def _address(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr()) if tensor.layout == torch.strided else 0


def precision_name(dtype: Any) -> str:
    return str(dtype).replace("torch.", "").replace("bfloat", "bf").replace("float", "fp")
