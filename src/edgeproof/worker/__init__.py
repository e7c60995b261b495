"""What runs beside the model, also on a board: Python 3.7 and NumPy only, with relative imports only.

`agent` is one process a host. It starts one `serve` process a candidate, and takes turns among them.
"""
