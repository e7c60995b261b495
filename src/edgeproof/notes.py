"""Notes, and the registry of their codes. A test checks the registry against the codes that the source uses."""

from typing import Literal, NamedTuple

from msgspec import Struct


class Note(Struct, frozen=True):
    code: str
    message: str


class Code(NamedTuple):
    # "act" if it may change what the user should do.
    weight: Literal["act", "info"]
    meaning: str
    # What an anonymous record keeps of a note: only its code, the code's meaning, or the whole message.
    shared: Literal["code", "meaning", "message"] = "code"


BY_SUBJECT: dict[str, dict[str, Code]] = {
    "A row that did not run": {
        "crashed": Code("act", "The runtime's process died."),
        "failed": Code("act", "An inference raised an error."),
        "interrupted": Code("act", "The run ended before this row was done."),
        "skipped": Code("act", "The file could not be used, and the run went on without it."),
        "timeout": Code("act", "A load or an inference took longer than the time-out."),
        "unavailable": Code("act", "The runtime or the device is not on the host."),
        "unsupported": Code("act", "The route cannot run this file."),
    },
    "The model": {
        "signature": Code("info", "The file has other signatures than the one that was used.", "message"),
        "weights-as-inputs": Code(
            "act", "Weights are also listed as inputs, which keeps ONNX Runtime from folding them.", "message"
        ),
        "hidden-state": Code("act", "The model keeps state between inferences.", "message"),
        "random-operator": Code("info", "The model draws random numbers.", "message"),
        "runs-code": Code("info", "Loading the source runs code: it is a Python function or a .pt2 file.", "meaning"),
        "encoder-only": Code("act", "Of a model with an encoder and a decoder, only the encoder is used.", "message"),
        "torch-loading": Code("info", "How a PyTorch module differs from what its files state."),
        "python-branch": Code("act", "A PyTorch module branches on its values, which an export may lose.", "message"),
        "slow-build": Code(
            "act", "llama.cpp was built without features of this CPU, and may be far slower.", "message"
        ),
        "depth-failed": Code("act", "A language model failed with more tokens in its cache."),
        "own-text": Code("act", "A language model was checked on edgeproof's own text.", "message"),
        "text-repeated": Code("act", "The text was too short for one passage, and was repeated.", "message"),
        "calibration": Code("info", "How many samples an int8 variant was calibrated on."),
        "not-converted": Code("act", "A conversion failed or gave wrong values. It names the first operator at fault."),
        "shapes-fixed": Code("act", "A converted file takes only one shape, where its source takes several."),
        "for-device": Code("act", "What a device would take of a converted file, and how to compile it."),
        "variant-not-made": Code("act", "A precision or a repair could not be made."),
    },
    "The inputs and the labels": {
        "generated-data": Code(
            "act", "Some or all of the data was generated, which can hide faults that real data shows.", "meaning"
        ),
        "normalization-guessed": Code("act", "The model does not say which pixel values it expects.", "message"),
        "preprocessing-likelier": Code(
            "act", "Another preprocessing than the one used suits the model better.", "message"
        ),
        "config-unused": Code("act", "A file beside the model does not fit it, or asks for a step that was not done."),
        "inputs-cut": Code("act", "Some samples were longer than the input, and were cut short."),
        "inputs-clipped": Code(
            "act", "Some input values lie outside what the model can hold, and were clipped.", "meaning"
        ),
        "flags-unused": Code("act", "Some flags had no effect on these inputs.", "message"),
        "size-from-data": Code("info", "How the samples settled a dynamic dimension."),
        "sound": Code("info", "The sample rate and the window with which audio was read."),
        "text": Code("info", "Which columns of a table were read as text."),
        "function-python": Code("info", "The interpreter in which the user's functions ran."),
        "streamed": Code("info", "State is carried from each step of a recording to the next.", "meaning"),
        "state-not-carried": Code("act", "An input looks like state, and no output is carried into it.", "meaning"),
        "raw-data": Code("info", "The type with which raw files were read."),
        "encoding": Code("act", "A text file is not Unicode, and was read in another encoding."),
        "files-skipped": Code("act", "Some files in a folder are not inputs."),
        "keys-skipped": Code("info", "Some arrays in an archive name no input."),
        "labels": Code("act", "How the labels were read, or why they give no accuracy."),
        "labels-missing": Code("act", "Some samples have no label."),
        "labels-shifted": Code("act", "The labels seem to be off by one class."),
        "labels-unfit": Code(
            "act", "The baseline gets almost nothing right, so these labels cannot show what a row loses.", "meaning"
        ),
        "expected-differs": Code("act", "Trusted kernels do not give the expected outputs.", "message"),
        "expected-partly": Code("act", "Some outputs have no expected values.", "message"),
    },
    "The checks": {
        "non-finite": Code("act", "An output holds NaN or an infinity.", "message"),
        "empty-output": Code("act", "An output is empty for every sample.", "message"),
        "wrong-shape": Code("act", "An output has another shape than its reference's on some sample.", "message"),
        "stale-output": Code("act", "The outputs do not follow the inputs."),
        "not-repeatable": Code("act", "The same input gave different outputs.", "message"),
        "timed-outputs-differ": Code("act", "The outputs of timed inferences are not the ones that were checked."),
        "random-operator-differs": Code(
            "act", "The runtime's own random operator is off by more than the model's noise.", "message"
        ),
        "shape-dependent": Code(
            "act", "A file agrees with the baseline only at some of the input's shapes.", "message"
        ),
        "drift": Code("act", "The error grows along a recording.", "message"),
        "fp32-differs": Code("act", "Two fp32 files do not compute the same function."),
        "task-unknown": Code("act", "The outputs differ, and their task could not be guessed."),
        "too-few-samples": Code("act", "There are too few samples to bound the loss."),
        "thin-evidence": Code("act", "The checks rest on few samples, or on few objects in them."),
        "one-answer": Code("act", "The baseline gives every sample the same class."),
        "raw-head": Code("act", "A detector's outputs could not be decoded into objects.", "message"),
        "limits-unused": Code("act", "A limit does not apply to this model's task.", "message"),
        "box-units": Code("act", "A variant gives boxes in other units than the baseline.", "message"),
        "outputs-paired": Code(
            "info", "A variant's outputs differ from the baseline's in name, order or layout.", "message"
        ),
        "outputs-swapped": Code("act", "A variant's output names seem to be swapped.", "message"),
        "outputs-unpaired": Code("act", "A variant lacks one of the baseline's outputs.", "message"),
        "reference-fallback": Code(
            "act", "The trusted kernels could not run this file, so it has a lesser reference or none.", "meaning"
        ),
        "optimized-reference": Code("info", "A survey checked a large file against optimized kernels.", "message"),
        "twin-missing": Code("act", "A compiled file was given without the model that it was made from."),
        "cpu-part-unchecked": Code(
            "act", "The outputs depend on operators that the compiler left to the CPU, and were not checked."
        ),
        "lockstep-mismatch": Code(
            "act", "A back end of the delegate differs from the exact one in a layer.", "message"
        ),
    },
    "The cause of a wrong answer": {
        "int8-saturation": Code("act", "On a CPU without VNNI, int8 sums overflow.", "message"),
        "dynamic-quantization": Code("act", "The runtime rounds the inputs of integer weights to 8 bits.", "message"),
        "narrow-floats": Code("act", "The runtime's fp16 or bf16 is too coarse for this model.", "message"),
        "fp16-overflow": Code(
            "act", "A layer exceeds the largest fp16 number, so true fp16 gives wrong answers.", "meaning"
        ),
        "output-clipped": Code("act", "An output's quantized range is narrower than the baseline's values.", "meaning"),
        "output-step-coarse": Code(
            "act", "An output's quantization step is too coarse for some of its values.", "meaning"
        ),
        "first-divergence": Code("info", "The layer at which the values first diverge.", "message"),
        "not-located": Code("act", "No single layer could be blamed."),
    },
    "Where it ran": {
        "partial-offload": Code("act", "The accelerator left some operators to the CPU."),
        "placement-unknown": Code("act", "Nothing proves that the accelerator did the work."),
        "precision-differs": Code("act", "The kernels ran in another precision than the file or the route asks for."),
        "software-device": Code("act", "The device is software on the CPU, so its time is no device's."),
        "emulated": Code("act", "The processor was emulated, so its time and memory are no device's."),
        "simulated": Code("info", "The time is worked out from simulated cycles.", "message"),
        "layer-declined": Code("act", "The engine left a layer to the CPU.", "message"),
        "cpu-part-untimed": Code("act", "The time leaves out the operators that the compiler left to the CPU."),
        "linked-browser": Code("info", "It ran in the browser that opened the link."),
        "engine-built": Code("info", "The load time leaves out the one-off build of the engine."),
        "clock-lowered": Code("act", "The Edge TPU ran at half its highest clock."),
        "slow-link": Code("act", "The Edge TPU is on a slow USB link."),
        "route-missing": Code("act", "Another route could run this file, but is not installed."),
        "plug-in-broken": Code("act", "A plug-in cannot be loaded."),
        "not-tried": Code("info", "Some routes are tried only when they are named."),
    },
    "The timing": {
        "machine-busy": Code("act", "Other work ran on the host during the timing."),
        "throttled": Code("act", "The host was throttled during the timing."),
        "slow-cores": Code("act", "It ran on slower cores of a hybrid CPU."),
        "threads-differ": Code("act", "The runtime used another number of threads, or has more threads than cores."),
        "time-depends-on-input": Code("act", "Some samples take much longer than others."),
        "timed-shapes": Code("info", "The shapes of the samples that were timed.", "message"),
        "session-per-shape": Code("act", "The route compiles the model again for each shape.", "message"),
        "no-interval": Code("info", "There are too few sets for an interval."),
        "few-calls": Code("info", "There are too few inferences for a p95."),
        "one-at-a-time": Code("info", "The candidates could not take turns, which is noisier."),
        "throughput": Code("act", "The FPS is the rate of several streams together."),
        "survey": Code("info", "It was timed by the quick method, without an interval."),
        "folded": Code("info", "The runtime folded a micro-benchmark's layers away.", "message"),
        "profile-failed": Code("act", "The operators could not be timed."),
    },
    "Load patterns": {
        "load-not-applied": Code("act", "A load pattern does not apply to this row.", "message"),
        "load-failed": Code("act", "The row failed under a load pattern."),
        "batch-differs": Code("act", "Samples get other answers in a batch than alone."),
        "slowed": Code("act", "It got slower under sustained load."),
        "memory-growing": Code("act", "Its memory keeps growing under sustained load."),
        "no-energy": Code("act", "No meter gave the energy."),
        "power-log": Code("act", "How an outside meter's log was read, or why it was not."),
    },
    "Interruptions": {
        "link-lost": Code("act", "A board could no longer be reached."),
        "not-resumed": Code("act", "A group could not be resumed."),
        "retried": Code("act", "An earlier try of this row did not finish."),
        "model-changed": Code("act", "A model changed before the run was resumed."),
    },
    "tune": {
        "copies": Code("info", "Duplicate samples were left out."),
        "labels-unused": Code("act", "The budget left no time to use all labels."),
        "no-precisions": Code("act", "No lower precision was tried."),
        "over-budget": Code("info", "The search took longer than its budget."),
        "search-cut": Code("act", "The budget ended before all candidates were tried."),
        "search-crashed": Code("act", "Some trials crashed or timed out."),
        "search-failed": Code("act", "The search ended with an error."),
        "resumed": Code("info", "The search was resumed."),
    },
    "compare": {
        "lost-pass": Code("act", "A row that passed no longer does."),
        "maybe-slower": Code("act", "A row may be slower than the limit allows, but drift could explain that."),
        "all-moved": Code("act", "Every timed row moved the same way."),
        "accuracy-changed": Code("act", "A row's accuracy on the labels changed."),
        "file-changed": Code("info", "A row's file changed."),
        "inputs-changed": Code("info", "A row's input tensors changed."),
        "data-changed": Code("info", "A row was checked on other data, or for another task."),
        "route-changed": Code("info", "A row's route changed."),
        "hosts-differ": Code("act", "The runs were made on different hosts."),
        "disturbed": Code("act", "One of the runs was disturbed."),
        "incomplete": Code("act", "One of the runs is not complete."),
        "nothing-matched": Code("act", "No row is in both runs."),
        "same-run": Code("act", "Both are the same run."),
        "old-is-newer": Code("act", "The old run was made after the new one."),
        "no-times": Code("act", "No row was timed in both runs."),
        "not-timed": Code("info", "Only one of the runs timed this row."),
        "coarse": Code("info", "Only the p50s could be compared."),
        "not-interleaved": Code("info", "The intervals allow for drift between separate runs."),
        "matched-by-order": Code("info", "Rows that look alike were matched in order."),
        "anonymous": Code("info", "An anonymous run hides its machine and its paths."),
        "tuning": Code("info", "Two searches may end on different finalists."),
    },
    "The Edge TPU": {
        "parameters-streamed": Code("act", "Parameters cross the link on every inference."),
        "open-shape": Code("act", "The compiler may refuse the file for a dynamic dimension."),
        "executable-unread": Code("act", "The compiled executable is damaged, or of an unknown kind."),
        "log-unread": Code("info", "The compiler's log could not be used."),
        "plain-model-missing": Code(
            "info", "The mapped part counts as one operator, for lack of the plain model and the log."
        ),
    },
    "The DPU: models and plans": {
        "not-compiled": Code("act", "The .xmodel is not compiled."),
        "cpu-subgraphs": Code("act", "The program has to compute the subgraphs that were left to the CPU."),
        "dpu-constants": Code("info", "Operators on shapes and constants are not counted."),
        "dpu-size": Code("info", "A smaller DPU would leave more to the CPU."),
        "dpu-plan": Code("info", "How to estimate the model's speed on a DPU."),
        "dpu-partial": Code("act", "The estimate covers only the part that the DPU takes."),
        "dpu-partitions": Code("act", "The model is split, and the CPU's share is not estimated."),
        "dpu-options": Code("info", "Other options may be faster, within the estimate's error."),
        "dpu-softmax": Code("info", "The softmax core's time is not estimated."),
        "dpu-tight": Code("act", "The best configuration barely fits the board."),
        "unknown-sizes": Code("info", "Operators of unknown size are not counted."),
        "calibration-board": Code("act", "The calibration was made on another board."),
        "calibration-old": Code("act", "The calibration was made for an earlier form of the estimate."),
    },
    "The DPU: configurations and fingerprints": {
        "does-not-fit": Code("act", "The design does not fit the board."),
        "tight": Code("act", "The design barely fits the board."),
        "no-board": Code("info", "Without a board, the fit was not checked."),
        "no-project": Code("act", "The folder is not that of the vendor's project."),
        "recompile": Code("act", "The fingerprint changed, so models must be compiled again."),
        "clocks": Code("act", "The second clock is not twice the first."),
        "fast-clock": Code("act", "No build is known to meet timing at this clock."),
        "clock-ids": Code("info", "Numbered clocks were replaced by frequencies."),
        "ports": Code("act", "The platform must offer certain ports."),
        "release": Code("info", "The Vitis AI release was assumed."),
        "assumed-macro": Code("info", "A missing line of dpu_conf.vh was assumed."),
        "unknown-macros": Code("info", "dpu_conf.vh defines macros that are taken to have no effect."),
        "excerpt": Code("info", "The board's output is not whole, so the number of cores is unknown."),
        "several-fingerprints": Code("info", "The file names more than one fingerprint."),
        "mismatch": Code("act", "The log shows a model and a DPU with different fingerprints."),
        "argmax": Code("act", "The DPU's name stands for different fingerprints in different releases."),
        "old-dpu": Code("act", "The DPU is from Vitis AI 2.0 or earlier."),
    },
    "The DPU: packaging and loading": {
        "firmware-name": Code("act", "The overlay names another bitstream than the app has."),
        "no-dpu-node": Code("act", "The overlay has no DPU node."),
        "no-zocl": Code("act", "The overlay has no node for XRT."),
        "part-unchecked": Code("info", "The bitstream's FPGA could not be checked."),
        "vart-conf": Code("act", "VART has to be told where the firmware is."),
        "no-xmutil": Code("info", "The steps leave out what would be unloaded first."),
        "fingerprint-unchecked": Code("info", "The loaded DPU's fingerprint was not verified."),
        "cores-unchecked": Code("info", "The loaded DPU's number of cores was not verified."),
        "not-restored": Code("act", "The earlier app could not be loaded again."),
    },
    "The engine": {
        "estimate": Code("info", "The resources are yosys's count, not Vivado's."),
        "unknown-cells": Code("info", "Some cells are not counted."),
        "long-path": Code("act", "A path between registers is too long for 200 MHz, by a rough estimate."),
        "more-kinds": Code("info", "The model has layers of kinds that were not written."),
        "tight-fit": Code("act", "A resource is so full that placement may fail."),
        "rounding-differs": Code("act", "The vectors were made with another rounding."),
    },
}
CODES = {name: code for codes in BY_SUBJECT.values() for name, code in codes.items()}
