"""Rounding a kernel one row at a time, while the later rows make up for each row's error.

The method is that of GPTQ (Frantar et al., 2022). Arrays have a leading axis of groups: a kernel
is [groups, inputs, outputs], and the Gram matrix of its inputs is [groups, inputs, inputs].
"""

from collections.abc import Callable

import numpy as np
from scipy.linalg import cho_solve, cholesky, solve_triangular

_BLOCK = 128
_SWEEPS = 4
# Inputs that the examples hardly excite must not be trusted to carry a correction.
_DAMPING = 0.01


def damp(gram: np.ndarray, examples: int) -> None:
    """Add to the diagonal, and more where the examples are few for the inputs."""
    energy = np.einsum("gii->gi", gram)  # a view
    share = _DAMPING + gram.shape[-1] / examples
    energy += share * energy + _DAMPING * energy.mean(-1, keepdims=True) + 1e-20


def solve(gram: np.ndarray, products: np.ndarray) -> np.ndarray:
    """The kernel whose outputs have these mean products with the inputs."""
    pairs = zip(gram, products, strict=True)
    return np.stack([cho_solve((_root(a), True), b, check_finite=False) for a, b in pairs])


def _root(gram: np.ndarray) -> np.ndarray:
    """Cholesky's lower factor. Damping leaves the matrix safe in float32."""
    return cholesky(gram.T, lower=True, check_finite=False)  # the transpose is in LAPACK's order


def _feedback(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order of the rows, and the share of each earlier row's error that each one takes up."""
    # The strongest inputs go first, while there are still many rows to absorb their errors.
    order = np.argsort(-np.diagonal(gram, axis1=1, axis2=2), -1)
    carry = np.empty(gram.shape, np.float32)
    for group, backward in enumerate(order[:, ::-1]):
        # With gram = U U' and U upper triangular, the error is a sum of squares, one for each row.
        upper = _root(gram[group].take(backward, 0).take(backward, 1))[::-1, ::-1]
        np.divide(upper.T, np.diagonal(upper)[:, None], out=carry[group], casting="same_kind")
    return order, carry


def error_after_feedback(own_errors: np.ndarray, gram: np.ndarray) -> np.ndarray:
    """The kernel's error that `round_with_feedback` leaves, from that of each single rounding."""
    result = np.empty_like(own_errors)
    for group, (order, carry) in enumerate(zip(*_feedback(gram), strict=True)):
        result[group, order] = solve_triangular(carry, own_errors[group, order], lower=True)
    return result


def round_with_feedback(
    kernel: np.ndarray, gram: np.ndarray, round_row: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> np.ndarray:
    """`round_row(values, rows)` rounds one row of each group."""
    groups, size = np.arange(len(kernel))[:, None], kernel.shape[1]
    order, carry = _feedback(gram)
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
    rounded, kernel, gram = (x.astype(np.float32) for x in (start, kernel, gram))
    size = kernel.shape[1]
    for _ in range(_SWEEPS):
        errors = kernel - rounded
        for first in range(0, size, _BLOCK):
            slopes = gram[:, first : first + _BLOCK] @ errors
            changes = np.zeros_like(slopes)
            for done, row in enumerate(range(first, min(first + _BLOCK, size))):
                recent = gram[:, row : row + 1, first:row] @ changes[:, :done]
                best = rounded[:, row] + (slopes[:, done] - recent[:, 0]) / gram[:, row, row, None]
                result = round_row(best, np.full(len(kernel), row))
                changes[:, done] = result - rounded[:, row]
                rounded[:, row] = result
            errors[:, first : first + _BLOCK] -= changes
    return rounded
