"""The arithmetic of quantization, as functions of tensors and arrays. Nothing here imports Keras.

Grids and ranges:
    grid: Fitting a grid to a range, and rounding to it.
    ranges: How an activation's range follows the training batches.
    histogram: Choosing a range in calibration.
    dynamic: Rounding each row of a product's input on a range of its own.

Weights:
    weights: Folding batch normalization (BN) into a kernel, and rounding the kernel and its bias.
    row_scales: Rounding an embedding table with a scale for each row.
    blocks: A scale for each block of a kernel's inputs, and the tables of dynamic layers.
    gptq: Rounding a kernel so that its outputs, and not its weights, change least.
    structure: Keeping a pruned or clustered kernel as it is.

The training step:
    activations: Bias or BN, clamp and rounding in one fused step, with its gradient.
    batch_norm: BN's moving statistics, and BN across replicas.
    convolution, resizing: Faster forms of operators and of their gradients.
    recurrence: A loop over time, and its gradient.
    xla: Running such functions as XLA kernels.

Operators and solvers:
    linear: One description of convolutions, Dense and per-channel scaling.
    buckets: Sorting values into buckets, by comparisons alone.
    volumes: 3-D convolutions and pools as 2-D ones.
    deviation: The factor by which a layer normalization scales each row.
    integer_program: The solver with which the search chooses among options.
"""
