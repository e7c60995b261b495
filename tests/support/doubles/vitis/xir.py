"""A double of AMD's module xir, with the names of its pybind11 wrapper. It reads the file by itself, on Python 3.7."""

from collections import defaultdict


def _varint(data, at):
    value = shift = 0
    while True:
        value, shift, at = value | (data[at] & 127) << shift, shift + 7, at + 1
        if data[at - 1] < 128:
            return value, at


def _fields(data):
    found, at = defaultdict(list), 0
    while at < len(data):
        tag, at = _varint(data, at)
        value, at = _varint(data, at) if tag & 7 in (0, 2) else ({1: 8, 5: 4}[tag & 7], at)
        if tag & 7:
            value, at = data[at : at + value], at + value
        found[tag >> 3].append(value)
    return found


def _numbers(parts):
    for part in parts:
        at = 0
        while isinstance(part, bytes) and at < len(part):
            value, at = _varint(part, at)
            yield value
        yield from [part] * isinstance(part, int)


class _Attributes:
    def __init__(self, entries):
        self._values = {entry[1][0].decode(): _fields(entry[2][0]) for entry in map(_fields, entries)}

    def has_attr(self, name):
        return name in self._values

    def get_attr(self, name):
        ((kind, (value,)),) = self._values[name].items()
        if kind == 5:
            return value - (value >> 63 << 64)
        return value.decode() if kind == 11 else _fields(value)[1][0] if kind == 12 else value


class Tensor(_Attributes):
    def __init__(self, fields):
        super().__init__(fields[10])
        self.name, self.dims = fields[1][0].decode(), list(_numbers(fields[2]))
        self.dtype = ["int", "uint", "xint", "xuint", "float"][sum(fields[5])] + str(fields[6][0])


class Op(_Attributes):
    def __init__(self, fields):
        super().__init__(fields[3])
        self.name, self.type, self.output = fields[1][0].decode(), fields[2][0].decode(), Tensor(_fields(fields[5][0]))
        self.arguments = {each[1][0].decode(): [name.decode() for name in each[2]] for each in map(_fields, fields[4])}
        self.sources = {name for names in self.arguments.values() for name in names}


class Subgraph(_Attributes):
    def __init__(self, fields, ops):
        super().__init__(fields[5])
        self._name, self.all_ops = fields[1][0].decode(), ops
        self._children = [Subgraph(_fields(child), ops) for child in fields[10]]
        self.op_names = {name.decode() for name in fields[3]}.union(*(child.op_names for child in self._children))
        self.taken = set().union(*(ops[name].sources for name in self.op_names)) - self.op_names

    def get_name(self):
        return self._name

    def toposort_child_subgraph(self):
        done, made = [], set()
        while len(done) < len(self._children):
            done.append(next(child for child in self._children if child not in done and child.taken <= made))
            made |= done[-1].op_names
        return done


class Graph:
    @staticmethod
    def deserialize(path):
        with open(path, "rb") as file:
            fields = _fields(file.read())
        graph = Graph()
        graph._root = Subgraph(_fields(fields[10][0]), {op.name: op for op in (Op(_fields(f)) for f in fields[5])})
        return graph

    def get_root_subgraph(self):
        return self._root
