"""Rounding a kernel one row at a time, while the later rows make up for each row's error.

The method is that of Frantar et al., 2022, "GPTQ: Accurate Post-Training Quantization for
Generative Pre-trained Transformers" (arXiv:2210.17323). It minimizes the error of the layer's
outputs on calibration data. `tuning` gathers the statistics and calls these functions.

Arrays have a leading axis for the groups of a grouped convolution. A kernel is [groups, inputs,
outputs]. The Gram matrix of its inputs, which the paper calls the Hessian, is [groups, inputs,
inputs].
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular

_BLOCK = 128  # rows that take up the earlier errors in one matrix product, as in the paper
_SWEEPS = 4  # of coordinate descent over all the rows
# Inputs that the examples hardly excite must not be trusted to carry a correction.
_DAMPING = 0.01

# Takes one row of each group, as values [groups, outputs] and indices [groups], and rounds it.
RoundRow = Callable[[np.ndarray, np.ndarray], np.ndarray]


def damp(gram: np.ndarray, examples: int, has_outliers: bool = False) -> None:
    """Add to the Gram matrix's diagonal in place, so that it can be factorized safely.

    Args:
        gram: The Gram matrix.
        examples: How many input vectors it rests on. The fewer for its size, the more is added.
        has_outliers: Whether a few inputs may be huge, as they can be in float. The median input
            then sets the floor, and not the mean.
    """
    energy = np.einsum("gii->gi", gram)  # a view
    share = _DAMPING + gram.shape[-1] / examples
    typical = energy.mean(-1, keepdims=True)
    if has_outliers:
        typical = np.maximum(np.median(energy, -1, keepdims=True), _DAMPING**2 * typical)
    energy += share * energy + _DAMPING * typical + 1e-20


class Factors(NamedTuple):
    """A Gram matrix, with its rows and columns in `order`, as `carry.T @ diag(energy) @ carry`.

    Attributes:
        order: The order in which the kernel's rows are rounded, as [groups, inputs].
        carry: The share of each earlier row's error that each row takes up. It is [groups, inputs,
            inputs], and lower triangular with ones on the diagonal.
        energy: What a unit of squared error that is left in each row costs, as [groups, inputs].
    """

    order: np.ndarray
    carry: np.ndarray
    energy: np.ndarray


def factorize(gram: np.ndarray) -> Factors:
    """Factorize a damped Gram matrix by Cholesky's method. Damping makes float32 safe for that."""
    # The strongest inputs go first, while there are still many rows to absorb their errors.
    order = np.argsort(-np.diagonal(gram, axis1=1, axis2=2), -1)
    carry, energy = np.empty(gram.shape, np.float32), np.empty(order.shape, np.float32)
    for group, backward in enumerate(order[:, ::-1]):
        # With gram = U U' and U upper triangular, the error is a sum of squares, one for each row.
        turned = gram[group].take(backward, 0).take(backward, 1).T  # which is LAPACK's order
        upper = cholesky(turned, lower=True, overwrite_a=True, check_finite=False)[::-1, ::-1]
        np.divide(upper.T, np.diagonal(upper)[:, None], out=carry[group], casting="same_kind")
        energy[group] = np.diagonal(upper) ** 2
    return Factors(order, carry, energy)


def error_costs(factors: Factors) -> np.ndarray:
    """What a unit of squared error in rounding each row costs, after the others make up for it.

    The result is [groups, inputs], in the kernel's own order.
    """
    return np.take_along_axis(factors.energy, np.argsort(factors.order, -1), -1)


def solve(factors: Factors, products: np.ndarray) -> np.ndarray:
    """Solve the least-squares problem `gram @ kernel = products` for the kernel.

    Args:
        factors: The factorized Gram matrix of the inputs.
        products: The mean products of each input with each wanted output, in a kernel's shape.
    """
    result = np.empty_like(products)
    for group, (order, carry, energy) in enumerate(zip(*factors, strict=True)):
        halfway = _solve_carry(products[group, order], carry, "T")
        result[group, order] = _solve_carry(halfway / energy[:, None], carry)
    return result


def error_after_feedback(own_errors: np.ndarray, factors: Factors) -> np.ndarray:
    """Predict the kernel's error after `round_with_feedback`, without running it.

    Args:
        own_errors: The error that each single rounding makes, in a kernel's shape.
        factors: The factorized Gram matrix of the inputs.

    Returns:
        The difference between the exact and the rounded kernel, in the same shape.
    """
    result = np.empty_like(own_errors)
    for group, (order, carry, _) in enumerate(zip(*factors, strict=True)):
        result[group, order] = _solve_carry(own_errors[group, order], carry)
    return result


def _solve_carry(x: np.ndarray, carry: np.ndarray, transpose: str = "N") -> np.ndarray:
    return solve_triangular(carry, x, transpose, lower=True, check_finite=False)


def round_with_feedback(kernel: np.ndarray, factors: Factors, round_row: RoundRow) -> np.ndarray:
    """Round a kernel row by row, and add each row's error to the rows that are still to come.

    Args:
        kernel: The exact values.
        factors: The factorized Gram matrix of the inputs.
        round_row: Rounds one row of each group to the kernel's grid.

    Returns:
        The rounded kernel, as real values in float32.
    """
    groups, size = np.arange(len(kernel))[:, None], kernel.shape[1]
    order, carry, _ = factors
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
    start: np.ndarray, kernel: np.ndarray, gram: np.ndarray, round_row: RoundRow
) -> np.ndarray:
    """Improve a rounded kernel by coordinate descent: each row in turn takes its best codes.

    The error never rises. This polishes the result of `round_with_feedback`. For a pruned kernel it
    replaces that, as too few weights are free to absorb the errors.

    Args:
        start: The rounded kernel to begin with.
        kernel: The exact values.
        gram: The damped Gram matrix of the inputs.
        round_row: Rounds one row of each group to the kernel's grid.

    Returns:
        The rounded kernel, as real values in float32.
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
