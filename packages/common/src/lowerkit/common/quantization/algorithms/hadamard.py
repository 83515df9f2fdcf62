"""Orthogonal matrices whose entries have nearly equal magnitudes."""

import math

import sympy
import torch


def create_rotation(size: int, preserves_mean: bool) -> torch.Tensor:
    """Return a deterministic orthogonal float64 matrix that spreads each channel evenly over all `size` channels.

    With `preserves_mean` it maps the vector of ones to itself, and so commutes with a LayerNorm without affine part.
    """
    signs = torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    rotation = signs * _create_flat_matrix(size) / math.sqrt(size)
    if not preserves_mean:
        return rotation
    # A Householder reflection maps the image of the ones back to them.
    normal = torch.nn.functional.normalize(rotation.sum(0) - 1, dim=0)
    return rotation - 2 * torch.outer(rotation @ normal, normal)


def _create_flat_matrix(size: int) -> torch.Tensor:
    """Return a Hadamard matrix by Sylvester's and Paley's constructions, with a Hartley matrix for any odd factor."""
    indices = torch.arange(size)
    if size % 4 == 0 and sympy.isprime(prime := size - 1):
        characters = -torch.ones(prime, dtype=torch.float64)
        characters[indices.square() % prime] = 1
        matrix = torch.ones(size, size, dtype=torch.float64)
        matrix[1:, 1:] = characters[(indices[1:, None] - indices[1:]) % prime]
        matrix[1:, 0] = -1
        return matrix
    if size % 2 == 0:
        half = _create_flat_matrix(size // 2)
        return torch.cat([torch.cat([half, half], 1), torch.cat([half, -half], 1)])
    angles = torch.outer(indices, indices).double() * (2 * math.pi / size)
    return angles.cos() + angles.sin()
