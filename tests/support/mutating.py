"""Seeded damage to a file: to its bytes, or to its structure, which gets past the parser. Each maps bytes to bytes."""

import copy
import io
import json
import math
import re
import struct
import tempfile
import tomllib
from collections import defaultdict
from xml.etree import ElementTree

import flatbuffers
import gguf
import numpy as np
import yaml
from ai_edge_litert import schema_py_generated as schema

INTEGERS = (0, 1, -1, -2, 2, 3, 7, 99, 255, 2**15, 2**31 - 1, -(2**31), 2**40, 2**63 - 1)
FLOATS = (0.0, -1.0, 0.5, 1e-30, 1e-320, 1e30, 1e308, math.nan, math.inf)
# None of these names a host, or a place outside the mutant's folder.
TEXTS = ("", " ", "x", "-1", "1e999", "nan", "=", ",", "%", "a\0b", "\x1b[2J\n", "\u202e\u00e9", "9" * 5000)
ODDITIES = (*INTEGERS, 10**30, *FLOATS, *TEXTS, True, None, [], {}, [[]], [0], ["x"], {"x": 1})


def in_bytes(rng, data):
    data, at = bytearray(data), rng.randrange(len(data))
    match rng.randrange(7):
        case 0:
            del data[at:]
        case 1:
            data[at:at] = rng.randbytes(rng.choice((1, 4, 64)))
        case 2:
            del data[at : at + rng.choice((1, 4, 64))]
        case 3:  # A huge length, for a flatbuffer and for a protobuf.
            data[at & ~3 : (at & ~3) + 4] = rng.choice((b"\xff\xff\xff\x7f", b"\xff\xff\xff\xff", b"\0\0\1\0"))
        case _:
            data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


def in_lines(rng, data):
    lines = data.splitlines(keepends=True)
    _rearrange(rng, lines)
    return b"".join(lines)


def _rearrange(rng, items):
    a, b = rng.randrange(len(items)), rng.randrange(len(items))
    match rng.randrange(4):
        case 0:
            del items[a]
        case 1:
            items.insert(b, copy.deepcopy(items[a]))
        case 2:
            items[a], items[b] = copy.deepcopy(items[b]), copy.deepcopy(items[a])
        case _:
            del items[a:]


def _pick(rng, places):
    """Each kind of place is as likely as any other, so that long lists do not draw all the damage."""
    kinds = defaultdict(list)
    for kind, *place in places:
        kinds[kind].append(place)
    return rng.choice(rng.choice(list(kinds.values())))


def _like(rng, value, texts):
    """Another value of the same type. Another name of the same file makes cycles and dangling references."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | np.integer):
        return rng.choice((*INTEGERS, int(value) + 1, int(value) - 1))
    if isinstance(value, float | np.floating):
        return rng.choice(FLOATS)
    text = rng.choice(texts if texts and rng.random() < 0.6 else TEXTS)
    return text.encode() if isinstance(value, bytes) and isinstance(text, str) else text


def _tree_places(node, path=()):
    fields = vars(node) if hasattr(node, "__dict__") else node
    if isinstance(fields, dict | list):
        for key, value in fields.items() if isinstance(fields, dict) else enumerate(fields):
            if isinstance(value, np.ndarray):
                value = fields[key] = value.tolist()
            kind = (*path, key if isinstance(key, str) else isinstance(value, dict) and value.get("event"))
            yield kind, fields, key
            yield from _tree_places(value, kind)


def _change_tree(rng, tree, typed=False):
    places = list(_tree_places(tree))
    texts = [holder[key] for _, holder, key in places if isinstance(holder[key], str | bytes)]
    holder, key = _pick(rng, [place for place in places if not typed or place[1][place[2]] is not None])
    value, chance = holder[key], rng.random()
    if chance < 0.12 and not typed:
        del holder[key]
    elif (chance < 0.27 or value is None) and not typed:
        holder[key] = rng.choice(ODDITIES)
    elif isinstance(value, list) and value:
        _rearrange(rng, value)
    elif isinstance(value, int | float | str | bytes | np.number):
        holder[key] = _like(rng, value, texts)
    else:
        holder[key] = None if typed else type(value)()
    return tree


def in_json(rng, data):
    return json.dumps(_change_tree(rng, json.loads(data))).encode()


def in_json_lines(rng, data):
    lines = _change_tree(rng, list(map(json.loads, data.splitlines())))
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def _as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_as_toml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_toml, value)) + "]"
    return "1999-12-31" if value is None else repr(value) if isinstance(value, float) else json.dumps(value)


def in_toml(rng, data):
    tree = _change_tree(rng, tomllib.loads(data.decode()))
    return "".join(f"{key} = {_as_toml(value)}\n" for key, value in tree.items()).encode()


def in_tflite(rng, data):
    while True:
        model = _change_tree(rng, schema.ModelT.InitFromPackedBuf(data), typed=True)
        builder = flatbuffers.Builder()
        try:
            builder.Finish(model.Pack(builder), b"TFL3")
        except (TypeError, AttributeError, OverflowError, struct.error):  # The value does not fit its field.
            continue
        return bytes(builder.Output())


def _message_places(message):
    for field, value in message.ListFields():
        yield field.full_name, message, field
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from _message_places(inner)


def in_protobuf(kind):
    def mutate(rng, data):
        root = kind.FromString(data)
        places = list(_message_places(root))
        named = [(getattr(message, f.name), f.is_repeated) for _, message, f in places if f.type == f.TYPE_STRING]
        texts = [text for value, repeated in named for text in (value if repeated else [value])]
        message, field = _pick(rng, places)
        value, chance = getattr(message, field.name), rng.random()
        try:
            if chance < 0.15 or (field.message_type and not field.is_repeated):
                message.ClearField(field.name)
            elif not field.is_repeated:
                setattr(message, field.name, _like(rng, value, texts))
            else:
                items = list(map(copy.deepcopy, value))
                if field.message_type or chance < 0.45:
                    _rearrange(rng, items)
                else:
                    items[rng.randrange(len(items))] = _like(rng, items[0], texts)
                del value[:]
                value.extend(items)
        except ValueError:  # The value does not fit its field.
            return mutate(rng, data)
        return root.SerializeToString()

    return mutate


def in_xml(rng, data):
    root = ElementTree.fromstring(data)
    places = [((each.tag, key), each, key) for each in root.iter() for key in (*each.attrib, None)]
    element, key = _pick(rng, places)
    alike = [each.get(key) for each in root.iter(element.tag) if key in each.attrib]
    other = str(rng.choice(rng.choice((INTEGERS, TEXTS[:9], alike or INTEGERS))))
    if key is None and len(element):
        children = list(element)
        _rearrange(rng, children)
        element[:] = children
    elif key is None:
        element.text = other
    elif rng.random() < 0.2:
        del element.attrib[key]
    else:
        element.set(key, other)
    return ElementTree.tostring(root)


def in_yaml(rng, data):
    return yaml.safe_dump(_change_tree(rng, yaml.safe_load(data))).encode()


def in_words(rng, data):
    """For tables, and for ncnn's lines of KEY=VALUE."""
    parts = re.split(r"([\s,=]+)", data.decode())
    words = range(0, len(parts), 2)
    other = rng.choice(rng.choice((INTEGERS, FLOATS, TEXTS, [parts[k] for k in words])))
    parts[rng.choice(words)] = str(other)
    return "".join(parts).encode()


def in_header(rng, data):
    """For a binary file whose structure is at its start, where damage anywhere would mostly hit the payload."""
    end = min(len(data), rng.choice((48, 128, 700, 7000)))
    if rng.random() < 0.5:
        return in_bytes(rng, data[:end]) + data[end:]
    at, size = rng.randrange(end), rng.choice((1, 2, 4, 8))
    return data[:at] + (rng.choice(INTEGERS) % 256**size).to_bytes(size, "little") + data[at + size :]


def in_gguf(rng, data):
    """Gives a key's value, or a tensor's shape, type or offset, another number or another type of the same size."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        reader = gguf.GGUFReader(file.name, "r+")
        field = rng.choice([*reader.fields.values(), *(each.field for each in reader.tensors[:4])])
        part = rng.choice([each for each in field.parts[:6] if each.itemsize > 1][-3:])
        number = rng.choice(rng.choice((INTEGERS, range(13))))
        part.view(f"u{part.itemsize}")[rng.randrange(part.size)] = number % 256**part.itemsize
        return reader.data.tobytes()


def in_arrays(rng, data):
    """For .npz: drops an array, or changes its type, its shape or a value."""
    arrays = dict(np.load(io.BytesIO(data)))
    value = arrays.pop(name := rng.choice(list(arrays)))
    if value.dtype.kind == "U":
        arrays[name] = np.array(rng.choice(ODDITIES[:30]))
    elif (chance := rng.random()) < 0.6 and value.size:
        arrays[name] = value
        value.flat[rng.randrange(value.size)] = np.array(_like(rng, value.flat[0], ())).astype(value.dtype)
    elif chance < 0.9:
        arrays[name] = rng.choice((value[None], value.ravel()[1:], value.T, value.astype("f"), value.astype(str)))
    np.savez(out := io.BytesIO(), **arrays)
    return out.getvalue()
