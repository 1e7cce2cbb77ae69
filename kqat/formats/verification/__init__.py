"""Checking that a file of any format computes what the quantized model does, for `kqat.verify`.

- `verifier.py` runs the file beside the model, and compares them a layer at a time.
- `dynamic.py` has the unit and the tolerance for a dynamic product.
- `probing.py` gets the values of the file's inner tensors, in the model's own shapes.
- `findings.py` holds what is found for one layer, and `report.py` for the whole file.
- `plots.py` draws the figures of the report's web page.

Each back end has a `verification.py`, which supplies what depends on its format.
"""
