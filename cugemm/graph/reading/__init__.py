"""From a file's nodes to layers. `importer` goes through them, and `operators` is the table.

A translator takes the assembly and then the node's inputs, which are Values or constants. Its
keyword-only parameters are the attributes that it understands. Where it raises UnsupportedError,
the node goes to `onnx.reference`.
"""
