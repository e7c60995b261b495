"""A tiny Llama, as a GGUF file and in the ways that exporters write ONNX and OpenVINO files. All have one function."""

from pathlib import Path

import gguf
import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

WIDTH, HEADS, HEAD, CLASSES, CONTEXT, BASE = 256, 4, 64, 259, 96, 10000.0
SHAPES = {"token_embd": (CLASSES, WIDTH), "output": (CLASSES, WIDTH)}
SHAPES |= {f"blk.0.{name}": (WIDTH, WIDTH) for name in ("attn_q", "attn_k", "attn_v", "attn_output")}
SHAPES |= {f"blk.0.ffn_{name}": (WIDTH, WIDTH) for name in ("gate", "up", "down")}
RANDOM = np.random.default_rng(0)
# Whole in fp16, so that a file in that precision is the same model.
WEIGHTS = {name: (RANDOM.normal(size=shape) / 12).astype(np.float16).astype("f") for name, shape in SHAPES.items()}


def gguf_file(name="tiny.gguf", half=False, base=BASE, adds_start=True, causal=True):
    writer = gguf.GGUFWriter(name, "llama")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(base)
    writer.add_causal_attention(causal)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))])
    writer.add_token_types([2, 3, 3] + [6] * 256)
    writer.add_add_bos_token(adds_start)
    for called, weights in WEIGHTS.items():
        writer.add_tensor(f"{called}.weight", weights.astype(np.float16) if half else weights)
    for called in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{called}.weight", np.ones(WIDTH, "f"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return name


def _normed(x, y):
    mean = f"{y}2 = Mul({x}, {x}) {y}m = ReduceMean<axes=[-1]>({y}2)"
    return f"{mean} {y}e = Add({y}m, eps) {y}r = Sqrt({y}e) {y} = Div({x}, {y}r)"


def _turned(x):
    return f"{x}c = Mul({x}h, cosines) {x}t = MatMul({x}h, turn) {x}s = Mul({x}t, sines) {x}r = Add({x}c, {x}s)"


SPELLED_OUT = f"""
    cosines = Gather(cos, position_ids) sines = Gather(sin, position_ids)
    {" ".join(f"{x}4 = Reshape({x}, by_head) {x}h = Transpose<perm=[0,2,1,3]>({x}4)" for x in "qkv")}
    {_turned("q")} {_turned("k")}
    old_values = Mul(past_value, kept)
    present_key = Concat<axis=2>(past_key, kr) present_value = Concat<axis=2>(old_values, vh)
    keys = Transpose<perm=[0,1,3,2]>(present_key) products = MatMul(qr, keys) scores = Mul(products, scale)
    places = CumSum(attention_mask, one) column = Transpose(position_ids) after = Add(column, one)
    seen = LessOrEqual(places, after) masked = Where(seen, scores, lowest) shares = Softmax(masked)
    heads = MatMul(shares, present_value) by_token = Transpose<perm=[0,2,1,3]>(heads) mixed = Reshape(by_token, flat)"""
FUSED = f"""
    mask = Cast<to=6>(attention_mask) total = ReduceSum<keepdims=0>(mask) last = Sub(total, single)
    mixed, present_key, present_value = com.microsoft.GroupQueryAttention
        <num_heads={HEADS}, kv_num_heads={HEADS}, do_rotary=1, rotary_interleaved=1>
        (q, k, v, past_key, past_value, last, total, half_cos, half_sin)"""


def onnx_file(name="tiny.onnx", fused=False, slip_from=CONTEXT, kept=1.0):
    """`fused` is onnxruntime-genai's way, and else Optimum's. The others plant faults in positions and cache."""
    cache = f"float[batch,{HEADS},past_sequence_length,{'size' if fused else HEAD}]"
    text = f"""<ir_version: 9, opset_import: ["": 17, "com.microsoft": 1]>
    g (int64[batch,sequence_length] input_ids, int64[batch,total_sequence_length] attention_mask,
       {"" if fused else "int64[batch,sequence_length] position_ids,"} {cache} past_key, {cache} past_value)
    => (float[batch,sequence_length,{CLASSES}] logits, float[batch,{HEADS},total,{HEAD}] present_key,
        float[batch,{HEADS},total,{HEAD}] present_value) {{
        x = Gather(token_embd, input_ids) {_normed("x", "a")}
        q = MatMul(a, attn_q) k = MatMul(a, attn_k) v = MatMul(a, attn_v)
        {FUSED if fused else SPELLED_OUT}
        attended = MatMul(mixed, attn_output) y = Add(x, attended) {_normed("y", "b")}
        gate = MatMul(b, ffn_gate) open = Sigmoid(gate) gated = Mul(gate, open) up = MatMul(b, ffn_up)
        inner = Mul(gated, up) down = MatMul(inner, ffn_down) z = Add(y, down) {_normed("z", "c")}
        logits = MatMul(c, output)
    }}"""
    places = np.arange(CONTEXT) + (np.arange(CONTEXT) >= slip_from)
    angles = places[:, None] * BASE ** (-np.arange(0, HEAD, 2) / HEAD)
    floats = {key.removeprefix("blk.0."): w if key == "token_embd" else w.T for key, w in WEIGHTS.items()}
    floats |= {"cos": np.cos(angles).repeat(2, 1), "sin": np.sin(angles).repeat(2, 1), "kept": kept}
    floats |= {"half_cos": np.cos(angles), "half_sin": np.sin(angles), "eps": 1e-6, "lowest": -1e9}
    floats |= {"turn": np.kron(np.eye(HEAD // 2), [[0, 1], [-1, 0]]), "scale": HEAD**-0.5}
    values = {key: np.array(value, "f") for key, value in floats.items()} | {"single": np.ones(1, np.int32)}
    values |= {"by_head": np.array([1, -1, HEADS, HEAD]), "flat": np.array([1, -1, WIDTH]), "one": np.array(1)}
    model = onnx.parser.parse_model(text)
    read = {each for node in model.graph.node for each in node.input}
    model.graph.initializer.extend(numpy_helper.from_array(v, key) for key, v in values.items() if key in read)
    names = {f"past_{part}": f"past_key_values.0.{part}" for part in ("key", "value")}
    names |= {f"present_{part}": f"present.0.{part}" for part in ("key", "value")}
    for value in (*model.graph.input, *model.graph.output):
        value.name = names.get(value.name, value.name)
    for edges in (each for node in model.graph.node for each in (node.input, node.output)):
        edges[:] = [names.get(each, each) for each in edges]
    Path(name).parent.mkdir(exist_ok=True)
    onnx.save(model, name)
    Path(name).with_name("config.json").write_text(f'{{"head_dim": {HEAD}, "max_position_embeddings": {CONTEXT}}}')
    return name


def stateful_ir(name="tiny.xml"):
    """The cache is in variables, and `beam_idx` picks its rows, as optimum-intel has it."""
    import openvino as ov
    import openvino.opset13 as ops
    from openvino.op.util import Variable, VariableInfo

    model, sinks = ov.Core().read_model(onnx_file("for_ir.onnx")), []
    beam = ops.parameter([-1], np.int32, name="beam_idx")
    beam.output(0).set_names({"beam_idx"})
    for past, present in zip(model.get_parameters()[3:], model.get_results()[1:], strict=True):
        info = VariableInfo()
        info.data_shape, info.data_type, info.variable_id = past.get_partial_shape(), ov.Type.f32, past.friendly_name
        held = ops.read_value(ops.constant(np.zeros((1, HEADS, 0, HEAD), "f")), variable := Variable(info))
        past.output(0).replace(ops.gather(held, beam, 0).output(0))
        sinks.append(ops.assign(present.input_value(0).get_node(), variable))
    ov.save_model(ov.Model(model.get_results()[:1], sinks, [*model.get_parameters()[:3], beam]), name, False)
    return name
