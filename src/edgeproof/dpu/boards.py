from edgeproof.targets.fpga import BOARDS

__all__ = ["BOARDS"]
