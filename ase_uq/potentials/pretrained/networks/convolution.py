"""SevenNet's convolution on the CPU, without storing a message for each edge.

With features x of the senders, radial weights w and angular factors m of the edges, the
convolution is the derivative by g of

    Q = Σ m[edge, term] · w[pair, u] · x[sender, u] · g[receiver, u]

over edges, terms and channels u. Q is linear in each of the four, so every derivative of any order
is again Q's derivative by one of them. Four loops thus serve for forces and for training on forces.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ase_uq.runtime.compiling import vectorised

ANGULAR, RADIAL, SENT, RECEIVED = range(4)


class Convolution:
    """Does what an e3nn ``TensorProduct`` with one ``"uvu"`` path for each output does, summed."""

    def __init__(self, product: Any, dtype: torch.dtype) -> None:
        sources = product.irreps_in1
        targets = product.irreps_out
        self._order = _by_component(sources)
        self._back = _by_component(targets).argsort()
        # The coupling coefficients are read off the product itself, whatever its conventions.
        widest = max(own.ir.dim for own in sources)
        angular = product.irreps_in2.dim
        component = torch.cat([torch.arange(own.ir.dim).repeat(own.mul) for own in sources])
        ones = (component == torch.arange(widest)[:, None]).to(dtype)
        with torch.no_grad():
            response = product(
                ones.repeat_interleave(angular, dim=0),
                torch.eye(angular, dtype=dtype).repeat(widest, 1),
                torch.ones(widest * angular, product.weight_numel, dtype=dtype),
            ).reshape(widest, angular, -1)
        terms = []
        couplings = []
        radial = 0
        for path in product.instructions:
            sent = sources.slices()[path.i_in1].start
            received = targets.slices()[path.i_out].start
            size = sources[path.i_in1].mul
            for a, k in np.ndindex(sources[path.i_in1].ir.dim, targets[path.i_out].ir.dim):
                if (coupling := response[a, :, received + k]).any():
                    terms.append((size, radial, sent + a * size, received + k * size))
                    couplings.append(coupling)
            radial += size
        self._terms = np.array(terms, np.uint64)
        self._couplings = torch.stack(couplings, dim=1)

    def __call__(
        self, features: torch.Tensor, harmonics: torch.Tensor, weights: torch.Tensor, ends: Any
    ) -> torch.Tensor:
        """Return the summed messages (N, F) for features (N, D).

        Each of the P pairs ``ends`` (P, 2) has one row of ``weights``. Rows p and P + p of
        ``harmonics`` are for the messages to its first and to its second atom.
        """
        factors = [harmonics @ self._couplings, weights, features.index_select(1, self._order)]
        shapes = [*(own.shape for own in factors), (len(features), len(self._back))]
        summed = _Derivative.apply(RECEIVED, (ends, self._terms, shapes), *factors, None)
        return summed.index_select(1, self._back)


def _by_component(irreps: Any) -> torch.Tensor:
    """Return the order of columns that puts the channels of each component side by side."""
    blocks = zip(irreps, irreps.slices(), strict=True)
    return torch.cat(
        [torch.arange(at.start, at.stop).reshape(own.mul, -1).T.ravel() for own, at in blocks]
    )


class _Derivative(torch.autograd.Function):
    """Q's derivative by the factor in one slot, which is passed as None."""

    @staticmethod
    def forward(context: Any, slot: int, layout: Any, *factors: Any) -> torch.Tensor:
        context.slot = slot
        context.layout = layout
        context.save_for_backward(*factors)
        ends, terms, shapes = layout
        result = factors[slot - 1].new_zeros(shapes[slot])
        arrays = [(result if own is None else own).detach().contiguous().numpy() for own in factors]
        _accumulate(slot, ends, terms, *arrays)
        return result

    @staticmethod
    def backward(context: Any, *slopes: Any) -> tuple[Any, ...]:
        factors = list(context.saved_tensors)
        found = [None] * 4
        factors[context.slot] = slopes[0]
        for slot in range(4):
            if context.needs_input_grad[2 + slot]:
                others = (*factors[:slot], None, *factors[slot + 1 :])
                found[slot] = _Derivative.apply(slot, context.layout, *others)
        return None, None, *found


@vectorised
def _accumulate(
    slot: int,
    ends: np.ndarray,
    terms: np.ndarray,
    m: np.ndarray,
    w: np.ndarray,
    x: np.ndarray,
    g: np.ndarray,
) -> None:
    """``terms`` (T, 4) holds a count of channels, and their first columns in w, x and g."""
    for p in range(len(ends)):
        for side in range(2):
            edge = p + side * len(ends)
            i = ends[p, side]
            j = ends[p, 1 - side]
            for term in range(len(terms)):
                size = terms[term, 0]
                a = terms[term, 1]
                b = terms[term, 2]
                c = terms[term, 3]
                factor = m[edge, term]
                if slot == ANGULAR:
                    for u in range(size):
                        factor += w[p, a + u] * x[j, b + u] * g[i, c + u]
                    m[edge, term] = factor
                elif slot == RADIAL:
                    for u in range(size):
                        w[p, a + u] += factor * x[j, b + u] * g[i, c + u]
                elif slot == SENT:
                    for u in range(size):
                        x[j, b + u] += factor * w[p, a + u] * g[i, c + u]
                else:
                    for u in range(size):
                        g[i, c + u] += factor * w[p, a + u] * x[j, b + u]
