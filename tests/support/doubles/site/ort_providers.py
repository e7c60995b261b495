"""ONNX Runtime's providers for NVIDIA, Qualcomm, Apple and DirectML, played by its CPU provider.

DOUBLE_FAULT is `coarse` for a GPU that multiplies in fp8, and `old` for a build from before version 1.24.
DOUBLE_ROUNDS makes products round their operands. DOUBLE_BUILD_SECONDS is what TensorRT takes to build an engine.
"""

import json
import os
import re
import time
from pathlib import Path
from types import SimpleNamespace

import onnxruntime

CPU, CUDA, TENSORRT, QNN, COREML, DML = (
    name + "ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt", "QNN", "CoreML", "Dml")
)
COMPILED = {TENSORRT: "TRTKernel_graph_main_77_0", QNN: "QNN_77_1", COREML: "77_CoreML_77_0", DML: "DmlFusedNode_0_0"}
WORDS = "True|true|False|false"
TENSORRT_SWITCHES = ("fp16_enable", "int8_enable", "engine_cache_enable", "cuda_graph_enable", "detailed_build_log")
VALUES = {
    CUDA: {"device_id": "[0-9]+", **dict.fromkeys(("use_tf32", "enable_cuda_graph"), f"0|1|{WORDS}")},
    TENSORRT: {
        **{f"trt_{name}": WORDS for name in TENSORRT_SWITCHES},
        **dict.fromkeys(("device_id", "trt_min_subgraph_size"), "[0-9]+"),
        **{f"trt_profile_{kind}_shapes": r"(.+:\d+(x\d+)*,?)+" for kind in ("min", "opt", "max")},
        **dict.fromkeys(("trt_engine_cache_path", "trt_int8_calibration_table_name"), ".+"),
    },
    QNN: {"backend_type": "cpu|gpu|htp", "backend_path": ".+", "enable_htp_fp16_precision": "0|1"},
    COREML: {"MLComputeUnits": "CPUOnly|CPUAndGPU|CPUAndNeuralEngine|ALL"},
    DML: {"device_id": "[0-9]+", "device_filter": "gpu|npu|any", "disable_metacommands": WORDS},
}
FAULT = os.environ.get("DOUBLE_FAULT")


def refuse_bad_options(name, options):
    for key, value in options.items():
        if key not in VALUES[name]:
            raise RuntimeError(f"Invalid {name} option: {key}")
        if not re.fullmatch(VALUES[name][key], value):
            raise RuntimeError(f"The value for the key '{key}' should be {VALUES[name][key]}.")
    if name == DML and options.get("device_filter") == "npu" and "device_id" not in options:
        raise RuntimeError("No devices detected that match the filter criteria.")


def engine_of(path, options):
    """An engine is a copy of the model. As the provider does, this finds a kept one by the file's name alone."""
    folder = Path(options.get("trt_engine_cache_path", "."))
    if "trt_int8_calibration_table_name" in options:
        (folder / options["trt_int8_calibration_table_name"]).read_bytes()
    engine = folder / f"{TENSORRT}_{Path(path).name}_sm87.engine"
    cached = options.get("trt_engine_cache_enable") in ("True", "true")
    if cached and engine.exists():
        if not engine.stat().st_size:
            raise RuntimeError(f"TensorRT EP could not deserialize engine from cache: {engine}")
        return str(engine)
    time.sleep(float(os.environ.get("DOUBLE_BUILD_SECONDS", "0")))
    with open("builds.log", "a") as log:
        print(Path(path).name, file=log)
    if cached:
        import onnx

        folder.mkdir(exist_ok=True)
        engine.write_bytes(onnx.load(path).SerializeToString())
    return path


def arithmetic(name, options):
    if FAULT == "coarse":
        return "fp8"
    if name == QNN or options.get("trt_fp16_enable") in ("True", "true"):
        return "fp16"
    ampere = int(os.environ.get("DOUBLE_CAPABILITY", "6")) >= 8 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    return "tf32" if ampere and options.get("use_tf32") not in ("0", "False", "false") else None


class Binding:
    """Its device memory is the host's. A CUDA graph keeps the buffers of its first call, whatever is bound later."""

    def __init__(self, real):
        self.real, self.inputs = real, {}
        self.copy_outputs_to_cpu = real.copy_outputs_to_cpu

    def bind_cpu_input(self, name, value):
        self.inputs[name] = from_numpy(value.copy())

    def bind_ortvalue_input(self, name, value):
        self.inputs[name] = value

    def bind_output(self, name, memory, number):
        self.real.bind_output(name, {"cuda": "cpu"}[memory], number)


class Session(onnxruntime.InferenceSession):
    def __init__(self, path, options, providers, **others):
        self.claimed, self.recorded = [name for name, _ in providers], None
        name, given = providers[0]
        self.replays = bool(
            {given.get("enable_cuda_graph"), given.get("trt_cuda_graph_enable")} & {"1", "True", "true"}
        )
        if name != CPU:
            Path("provider-options.json").write_text(json.dumps(providers))
            for each in providers[:-1]:
                refuse_bad_options(*each)
            path = engine_of(path, given) if name == TENSORRT else path
            if os.environ.get("DOUBLE_ROUNDS") and (precision := arithmetic(name, given)):
                from narrow_products import narrowed

                path = narrowed(path, precision)
        super().__init__(path, options, providers=[CPU])

    def get_providers(self):
        return self.claimed

    def run(self, names, inputs):
        if self.replays:
            inputs = self.recorded = self.recorded or {name: value.copy() for name, value in inputs.items()}
        return super().run(names, inputs)

    def io_binding(self):
        return Binding(super().io_binding())

    def run_with_iobinding(self, binding):
        self.recorded = (self.replays and self.recorded) or dict(binding.inputs)
        for name, value in self.recorded.items():
            binding.real.bind_ortvalue_input(name, value)
        super().run_with_iobinding(binding.real)

    @property
    def get_provider_graph_assignment_info(self):
        if FAULT == "old":
            raise AttributeError("get_provider_graph_assignment_info")
        parts = super().get_provider_graph_assignment_info()
        # DirectML fuses after the graph was shared out, so it lists each node on its own.
        nodes = [[node] for part in parts for node in part.get_nodes()]
        groups = [[node for (node,) in nodes]] if self.claimed[0] in (TENSORRT, QNN, COREML) else nodes
        return lambda: [SimpleNamespace(ep_name=self.claimed[0], get_nodes=group.copy) for group in groups]

    def end_profiling(self):
        file, name = Path(super().end_profiling()), self.claimed[0]
        events, within_call = [], False
        for event in json.loads(file.read_text().replace(CPU, name)):
            is_kernel = event["name"].endswith("_kernel_time")
            if is_kernel and name in COMPILED:
                event["name"], event["args"]["op_name"] = f"{name}_{COMPILED[name]}_0_kernel_time", COMPILED[name]
            if not (is_kernel and within_call and name in COMPILED):
                events.append(event)
            within_call = (within_call or is_kernel) and event["name"] != "model_run"
        file.write_text(json.dumps(events))
        return str(file)


from_numpy = onnxruntime.OrtValue.ortvalue_from_numpy


def claim(starts):
    onnxruntime.get_available_providers = lambda: [TENSORRT, CUDA, QNN, COREML, DML, CPU]
    if starts:
        onnxruntime.InferenceSession = Session
        onnxruntime.OrtValue.ortvalue_from_numpy = lambda value, memory, number: from_numpy(
            value, {"cuda": "cpu"}[memory]
        )
