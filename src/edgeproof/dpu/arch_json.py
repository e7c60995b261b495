"""Reads and edits arch.json, which tells the compiler what DPU to compile for."""

import json
import re

from edgeproof.errors import Refusal

KEYS = ("fingerprint", "target")
EXAMPLE = 'An arch.json is one line, such as {"fingerprint":"0x101000056010407"}.'


def read_arch_json(text: str, name: str) -> str:
    """The fingerprint or the DPU's name, as it is written."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        raise Refusal(f"{name} is damaged or cut short: it is not valid JSON.", EXAMPLE) from None
    for key in KEYS:
        if isinstance(fields, dict) and isinstance(fields.get(key), str | int):
            return str(fields[key])
    raise Refusal(f"{name} has neither a fingerprint nor a target.", EXAMPLE)


def edit_arch_json(text: str, name: str, fingerprint: int) -> str:
    """A target gives way to the fingerprint, since a name means another DPU in each release."""
    if not text.strip():
        return f'{{"fingerprint":"{fingerprint:#x}"}}\n'
    read_arch_json(text, name)
    fields = json.loads(text)
    if sum(key in fields for key in KEYS) == 1:
        pair = r'"(?:fingerprint|target)"(\s*:\s*)(?:"[^"\\]*"|[0-9]+(?=[\s,}]))'
        edited, count = re.subn(pair, rf'"fingerprint"\1"{fingerprint:#x}"', text)
        if count == 1:
            return edited
    fields.pop("target", None)
    return json.dumps(fields | {"fingerprint": hex(fingerprint)}) + "\n"
