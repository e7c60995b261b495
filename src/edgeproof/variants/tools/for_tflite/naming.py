"""The quantizer wants unique names and moves the outputs. The user must find everything where it was."""

from .network import DTYPES, Network


def key(subgraph: int, index: int) -> str:
    return f"<{subgraph}:{index}>"


def use_keys(network: Network) -> None:
    """Also hides the signatures, so that there is one way to restore them."""
    network.model.signatureDefs = []
    for number, graph in enumerate(network.model.subgraphs):
        for index, tensor in enumerate(graph.tensors or []):
            tensor.name = key(number, index).encode()


def restore_names(result: Network, original: Network, scaled: list[int]) -> None:
    """A tensor that was `scaled` no longer holds what its name stood for, and so its name gets an ending."""
    for moved, home in dict(zip(result.graph.outputs, original.graph.outputs, strict=True)).items():
        if moved != home:
            _swap(result, moved, home)
    result.model.signatureDefs = original.model.signatureDefs
    for graph, before in zip(result.model.subgraphs, original.model.subgraphs, strict=True):
        for tensor, old in zip(graph.tensors or [], before.tensors or [], strict=False):
            tensor.name, tensor.shapeSignature = old.name, old.shapeSignature
    names = original.names()
    for index in scaled:
        result.tensors[index].name = f"{names[index]}/scaled".encode()
    taken = set(names)
    for tensor in result.tensors[len(names) :]:
        origin = int(tensor.name.partition(b":")[2].partition(b">")[0])
        name = f"{names[origin]}/{DTYPES[tensor.type]}"
        while name in taken:
            name += "_"
        taken.add(name)
        tensor.name = name.encode()
        tensor.shapeSignature = original.tensors[origin].shapeSignature
    # A name that is no longer repeated would lose its number.
    now = result.names()
    for index in (*result.graph.inputs, *result.graph.outputs):
        if now[index] != names[index]:
            result.tensors[index].name = names[index].encode()


def _swap(network: Network, one: int, other: int) -> None:
    places = {one: other, other: one}
    network.tensors[one], network.tensors[other] = network.tensors[other], network.tensors[one]
    for holder in (network.graph, *network.graph.operators):
        holder.inputs = [places.get(k, k) for k in holder.inputs or []]
        holder.outputs = [places.get(k, k) for k in holder.outputs or []]
