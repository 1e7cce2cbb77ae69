"""Streaming files, which take a frame at each call and keep their history in states.

A clip is a whole sequence of frames. The model is first lowered for whole clips. Then:

- `timing.py` follows the axis of time through the operators.
- `receptive_fields.py` says which frames each sort of operator reads.
- `rewrite.py` makes each operator work on one call's frames, and turns earlier frames into states.

`clips.py` runs such a file on whole clips, for `predict` and `kqat.verify`.

For the general technique, see Rybakov et al., 2020, "Streaming keyword spotting on mobile devices"
(arXiv:2005.06720).
"""
