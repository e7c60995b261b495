"""Repairs and converts ONNX files with ONNX Runtime's tools."""

from .conversion import convert
from .ranking import sensitivity
from .repairs import repair

__all__ = ["convert", "repair", "sensitivity"]
