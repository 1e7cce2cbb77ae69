"""A causal language model's file, which takes a token at a time and caches its keys and values.

The model is first lowered for one whole text of the context's length, with no padding. Its masks,
rotary tables and learned positions are then constants. Nothing here knows a layer's class.

- `positions.py` follows the axis of positions through the operators, and finds the attention.
- `signatures.py` writes the graph again for one token and for a run of them, with the caches.

`running/text.py` runs such a file, and `signature_probes.py` gets its inner values for
`kqat.verify`.
"""
