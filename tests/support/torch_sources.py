"""Tiny PyTorch sources. Those that are files are written by the interpreter that has PyTorch."""

import os
import subprocess
import textwrap
from pathlib import Path

WITHOUT_TORCHVISION = str(Path(__file__).parent / "doubles/no_torchvision")
NET = """
import torch

class MyNet(torch.nn.Sequential):
    def __init__(self):
        nn = torch.nn
        super().__init__(nn.Conv2d(3, 4, 3, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(4, 5))
"""
SAVING = """
import safetensors.torch, transformers

torch.manual_seed(0)
net = MyNet().eval()
torch.save(net.state_dict(), "weights.pth")
safetensors.torch.save_file(net.state_dict(), "weights.safetensors")
torch.jit.script(net).save("scripted.pt")
example, batch = (torch.randn(2, 3, 16, 16),), ({0: torch.export.Dim("n", max=64)},)
torch.export.save(torch.export.export(net, example, dynamic_shapes=batch), "net.pt2")

sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16, initializer_range=0.5)
transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=32, **sizes)).save_pretrained("bert")
transformers.BertModel(transformers.BertConfig(vocab_size=32, **sizes)).save_pretrained("encoder")
transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=32, **sizes)).save_pretrained("masked")
with open("bert/vocab.txt", "w") as file:
    print(*"[PAD] [UNK] [CLS] [SEP] [MASK] a fine dull film".split(), sep="\\n", file=file)

sys.path.insert(0, sys.argv[1])
import timm

timm.models._hub.save_for_hf(timm.create_model("test_resnet", num_classes=7), "resnet", safe_serialization=True)
"""


def save_all(python, folder):
    """Write three bare checkpoints of MyNet, net.pt2, and the folders bert, encoder, masked and resnet."""
    quiet = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    Path(folder, "saving.py").write_text("import sys" + NET + SAVING)
    subprocess.run([python, "saving.py", WITHOUT_TORCHVISION], cwd=folder, env=quiet, check=True)


def script(name, forward, returned="Net()", axes=""):
    """Write a module with this body of `forward(self, x)`, and return the source's name."""
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(f"""import torch

class Net(torch.nn.Module):
    def forward(self, x):
{textwrap.indent(forward, " " * 8)}

def build():
    return {returned}, (torch.randn(1, 4),), {axes}
""")
    return f"{name}:build"
