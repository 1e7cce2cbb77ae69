"""Rewriting the captured graph into the operators and grids that integer runtimes have.

`conversion.py` runs the passes in this order:

    front.py: Keeps a model's first steps in float, if they need its exact inputs.
    simplify.py: Gives each computation one canonical form. It calls the next six.
    layouts.py: Moves channels-first layers to channels last.
    masks.py: Recognizes attention masks.
    normalizations.py: Recognizes layer normalization and its relatives.
    pointwise.py: Recognizes activations, and makes lookup tables of other functions.
    decisions.py: Moves comparisons and casts to tensors that are not yet rounded.
    integer_results.py: Rewrites the steps from real values to indices and flags.
    fuse.py: Fuses a kernel with its bias, batch normalization and activation.
    loops.py: Marks the nodes that run one time step at a time.
    support.py: Reports all that has no integer form.
    choices.py: Gives each node its quantizers, from `requests.py` and `overrides.py`.
    forms.py: Tells it which nodes a CPU runs fastest in static int8.
    placement.py: Gives each tensor a grid, in the records of `grids.py`. `embeddings.py` helps.
    heads.py: Gives losses the unrounded probabilities of a final softmax or sigmoid.
    gate_terms.py: Takes an LSTM out of the fused kernel's format, if that would harm it.
    rule_checks.py: Refuses the rules that have no effect.

The search also uses `equalizers.py`, to add nodes that rescale channels.
"""
