"""Finds out what the GPU computes in. LiteRT takes fp16 where the GPU has it, and does not say so."""

from __future__ import annotations

from typing import Any

import numpy as np

# fp16 rounds this to 1.
JUST_OVER_ONE = np.full(4, 1 + 2**-14, np.float32)


def computes_in_fp16(compile_bytes: Any) -> bool:
    model = compile_bytes(_squarer())
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    inputs[0].write(JUST_OVER_ONE)
    model.run_by_index(0, inputs, outputs)
    return bool(outputs[0].read(JUST_OVER_ONE.size, np.float32)[0] == 1)


def _squarer() -> bytes:
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    tensors = [schema.TensorT(name=name, shape=[1, JUST_OVER_ONE.size], hasRank=True) for name in "xy"]
    graph = schema.SubGraphT(tensors, [0], [1], [schema.OperatorT(inputs=[0], outputs=[1])])
    square = schema.BuiltinOperator.SQUARE
    code = schema.OperatorCodeT(deprecatedBuiltinCode=square, builtinCode=square)
    builder = flatbuffers.Builder()
    model = schema.ModelT(version=3, operatorCodes=[code], subgraphs=[graph], buffers=[schema.BufferT()])
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
