"""Anyone's script: only the runtime and NumPy. It compares the delegate with that runtime's reference kernels.

Usage: [OPTIONS=JSON] [WHOLE=1] stock_script.py LIBRARY ROUNDING MODEL...
With WHOLE, the delegate must take every operator.
"""

import json
import os
import sys

import numpy as np

try:
    from ai_edge_litert import interpreter as litert
except ImportError:
    from tflite_runtime import interpreter as litert


def outputs(interpreter, shape, seed):
    (detail,) = interpreter.get_input_details()
    interpreter.resize_tensor_input(detail["index"], shape)
    interpreter.allocate_tensors()
    values = np.random.RandomState(seed).randint(0, 256, shape).astype(np.uint8)
    values = np.float32(values) / 4 - 30 if detail["dtype"] == np.float32 else values.view(detail["dtype"])
    interpreter.set_tensor(detail["index"], values)
    interpreter.invoke()
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


library, rounding, *models = sys.argv[1:]
options = json.loads(os.environ.get("OPTIONS", "{}"))
for number, model in enumerate(models):
    delegate = litert.load_delegate(library, {"rounding": rounding, "threads": 1 + number % 2, **options})
    kernels = {"experimental_op_resolver_type": litert.OpResolverType.BUILTIN_REF}
    plain, ours = (litert.Interpreter(model, experimental_delegates=each, **kernels) for each in ([], [delegate]))
    assert "DELEGATE" in [op["op_name"] for op in ours._get_ops_details()], f"nothing of {model} was taken"
    if "WHOLE" in os.environ:
        last = ours._get_ops_details()[-1]
        assert set(last["outputs"]) == {each["index"] for each in ours.get_output_details()}, f"{model} is split"
        assert sum(op["op_name"] == "DELEGATE" for op in ours._get_ops_details()) == 1, f"{model} is split"
    stored = plain.get_input_details()[0]
    # Open sizes grow, and then shrink again.
    shapes = [stored["shape"] + growth * (stored["shape_signature"] < 0) for growth in (0, 2, 1)]
    for seed, shape in enumerate(shapes[: 1 if (shapes[0] == shapes[1]).all() else 3]):
        for k, pair in enumerate(zip(outputs(plain, shape, seed), outputs(ours, shape, seed), strict=True)):
            assert np.array_equal(*pair), f"output {k} of {model} differs at {shape}"
delegate.__del__()  # Before its interpreter, as the collector may have it.
del ours
print(len(models), "models equal")
