"""Repairs ONNX files, lowers their precision, and prepares them for other formats."""

from .conversion import convert
from .equivalents import rewrite
from .portable import cut, make_portable, operators
from .ranking import sensitivity
from .repairs import repair

__all__ = ["convert", "cut", "make_portable", "operators", "repair", "rewrite", "sensitivity"]
