"""Rounding a kernel one row at a time, while the later rows make up for each row's error.

The method is that of GPTQ (Frantar et al., 2022). Arrays have a leading axis of groups: a kernel
is [groups, inputs, outputs], and the Gram matrix of its inputs is [groups, inputs, inputs].
"""

from collections.abc import Callable

import numpy as np

_BLOCK = 128
_SWEEPS = 4
# Inputs that the examples hardly excite must not be trusted to carry a correction.
_DAMPING = 0.01


def damped(gram: np.ndarray, examples: int) -> np.ndarray:
    """Add to the diagonal, and more where the examples are few for the inputs."""
    size = gram.shape[-1]
    energy = np.diagonal(gram, axis1=1, axis2=2)
    share = _DAMPING + size / examples
    extra = share * energy + _DAMPING * energy.mean(-1, keepdims=True) + 1e-20
    return gram + extra[:, :, None] * np.eye(size)


def round_with_feedback(
    kernel: np.ndarray, gram: np.ndarray, round_row: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> np.ndarray:
    """`round_row(values, rows)` rounds one row of each group."""
    groups, size = np.arange(len(kernel))[:, None], kernel.shape[1]
    # The strongest inputs go first, while there are still many rows to absorb their errors.
    order = np.argsort(-np.diagonal(gram, axis1=1, axis2=2), -1)
    gram = gram[groups[:, :, None], order[:, :, None], order[:, None, :]]
    # With gram = U U' and U upper triangular, the error is a sum of squares, one for each row.
    upper = np.linalg.cholesky(gram[:, ::-1, ::-1])[:, ::-1, ::-1]
    carry = (upper / np.diagonal(upper, axis1=1, axis2=2)[:, None]).astype(np.float32)
    carry = np.ascontiguousarray(carry.transpose(0, 2, 1))

    exact = kernel[groups, order].astype(np.float32)
    errors, rounded = np.zeros_like(exact), np.empty_like(exact)
    for start in range(0, size, _BLOCK):
        block = slice(start, start + _BLOCK)
        wanted = exact[:, block] + carry[:, block, :start] @ errors[:, :start]
        for row in range(start, min(start + _BLOCK, size)):
            recent = carry[:, row : row + 1, start:row] @ errors[:, start:row]
            result = round_row(wanted[:, row - start] + recent[:, 0], order[:, row])
            rounded[groups[:, 0], order[:, row]] = result
            errors[:, row] = exact[:, row] - result
    return rounded


def improve_by_descent(
    start: np.ndarray,
    kernel: np.ndarray,
    gram: np.ndarray,
    round_row: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> np.ndarray:
    """From rounded values, move one row at a time to its best codes given all the others.

    The error never rises. It polishes the result of feedback, and replaces it for a pruned kernel,
    which has too few free weights to absorb the errors.
    """
    rounded, size = start.astype(np.float64), kernel.shape[1]
    for _ in range(_SWEEPS):
        for first in range(0, size, _BLOCK):
            block = slice(first, first + _BLOCK)
            slopes = gram[:, block] @ (kernel - rounded)
            for row in range(first, min(first + _BLOCK, size)):
                best = rounded[:, row] + slopes[:, row - first] / gram[:, row, row, None]
                change = round_row(best, np.full(len(kernel), row)) - rounded[:, row]
                rounded[:, row] += change
                slopes -= gram[:, block, row, None] * change[:, None]
    return rounded
