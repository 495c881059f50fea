"""Solvers for small matrices, which ONNX has no operators for."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from exportkit.plugin import NeedsFixedSizes
from exportkit_onnx.registry import rewrites


def _eliminate(matrix: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Gauss-Jordan with row pivoting: the solution of `matrix @ x = right`, and the determinant."""
    size = matrix.shape[-1]
    batch = matrix[..., :1, :1] * 0 + right[..., :1, :1] * 0
    both = torch.cat([matrix + batch, right + batch], -1)
    rows, determinant = torch.arange(size), torch.ones_like(batch[..., 0, 0])
    for step in range(size):
        best = both[..., step:, step].abs().argmax(-1, keepdim=True) + step
        order = torch.where(rows == step, best, torch.where(rows == best, step, rows))
        both = both.gather(-2, order.unsqueeze(-1).expand_as(both))
        pivot = both[..., step : step + 1, step : step + 1]
        determinant = torch.where(
            determinant == 0, 0, determinant * pivot[..., 0, 0] * torch.where(best[..., 0] == step, 1, -1)
        )
        line = both[..., step : step + 1, :] / pivot
        both = torch.where((rows == step).unsqueeze(-1), line, both - both[..., step : step + 1] * line)
    return both[..., size:], determinant


def _small(matrix: Tensor) -> bool:
    """The elimination is unrolled."""
    if not all(isinstance(size, int) for size in matrix.shape[-2:]):
        raise NeedsFixedSizes("a matrix to invert must have a fixed size")
    return 0 < matrix.shape[-1] <= 32 and not matrix.is_complex()


def _no_error(matrix: Tensor) -> Tensor:
    return matrix.new_zeros(matrix.shape[:-2], dtype=torch.int32)


@rewrites("linalg_inv_ex")
def inverse(matrix: Tensor, check_errors: bool = False) -> Any:
    if not _small(matrix):
        return NotImplemented
    return _eliminate(matrix, torch.eye(matrix.shape[-1], dtype=matrix.dtype))[0], _no_error(matrix)


rewrites("linalg_inv inverse")(lambda matrix: torch.linalg.inv_ex(matrix)[0])


@rewrites("linalg_solve")
def solve(matrix: Tensor, right: Tensor, left: bool = True) -> Any:
    if not _small(matrix) or not left or 0 in [size for size in right.shape if isinstance(size, int)]:
        return NotImplemented
    vector = right.ndim == 1 or (right.ndim == matrix.ndim - 1 and right.shape == matrix.shape[:-1])
    solution = _eliminate(matrix, right.unsqueeze(-1) if vector else right)[0]
    return solution[..., 0] if vector else solution


@rewrites("linalg_solve_triangular")
def solve_triangular(matrix: Tensor, right: Tensor, upper: bool, left: bool = True, unitriangular: bool = False) -> Any:
    used = matrix.triu(unitriangular) if upper else matrix.tril(-unitriangular)
    used = used + unitriangular * torch.eye(matrix.shape[-1], dtype=matrix.dtype)
    if not _small(matrix):
        return NotImplemented
    return _eliminate(used, right)[0] if left else _eliminate(used.mT, right.mT)[0].mT


@rewrites("linalg_det det")
def determinant(matrix: Tensor) -> Any:
    return _eliminate(matrix, matrix[..., :1])[1] if _small(matrix) else NotImplemented


@rewrites("linalg_cholesky_ex")
def cholesky(matrix: Tensor, upper: bool = False, check_errors: bool = False) -> Any:
    if not _small(matrix):
        return NotImplemented
    rest, columns = matrix.mT if upper else matrix, []
    for step in range(matrix.shape[-1]):
        column = rest[..., step] / rest[..., step, step, None].sqrt()
        columns.append(column := torch.where(torch.arange(matrix.shape[-1]) >= step, column, 0))
        rest = rest - column.unsqueeze(-1) * column.unsqueeze(-2)
    return torch.stack(columns, -2 if upper else -1), _no_error(matrix)


rewrites("linalg_cholesky")(lambda matrix, upper=False: torch.linalg.cholesky_ex(matrix, upper=upper)[0])
