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
"""The slots of the four factors of Q: m, w, x and g."""


class Convolution:
    """An e3nn ``TensorProduct`` with one ``"uvu"`` path for each output, summed over the edges.

    Such a path acts on each channel separately. A "term" is one component of its input, coupled to
    one component of its output.
    """

    def __init__(self, product: Any, dtype: torch.dtype) -> None:
        sources = product.irreps_in1
        targets = product.irreps_out
        self._input_order = _by_component(sources)
        self._output_order = _by_component(targets).argsort()
        # The coupling coefficients are read off the product itself, whatever its conventions.
        widest = max(block.ir.dim for block in sources)
        harmonic_count = product.irreps_in2.dim
        component = torch.cat([torch.arange(block.ir.dim).repeat(block.mul) for block in sources])
        ones = (component == torch.arange(widest)[:, None]).to(dtype)
        with torch.no_grad():
            response = product(
                ones.repeat_interleave(harmonic_count, dim=0),
                torch.eye(harmonic_count, dtype=dtype).repeat(widest, 1),
                torch.ones(widest * harmonic_count, product.weight_numel, dtype=dtype),
            ).reshape(widest, harmonic_count, -1)
        terms = []
        couplings = []
        radial_start = 0
        for path in product.instructions:
            sent_start = sources.slices()[path.i_in1].start
            received_start = targets.slices()[path.i_out].start
            channels = sources[path.i_in1].mul
            dimensions = (sources[path.i_in1].ir.dim, targets[path.i_out].ir.dim)
            for source_component, target_component in np.ndindex(dimensions):
                coupling = response[source_component, :, received_start + target_component]
                if coupling.any():
                    sent_column = sent_start + source_component * channels
                    received_column = received_start + target_component * channels
                    terms.append((channels, radial_start, sent_column, received_column))
                    couplings.append(coupling)
            radial_start += channels
        self._terms = np.array(terms, np.uint64)
        self._couplings = torch.stack(couplings, dim=1)

    def __call__(
        self, features: torch.Tensor, harmonics: torch.Tensor, weights: torch.Tensor, ends: Any
    ) -> torch.Tensor:
        """Return the summed messages (N, F) for features (N, D).

        Each of the P pairs ``ends`` (P, 2) has one row of ``weights``. Rows p and P + p of
        ``harmonics`` are for the messages to its first and to its second atom.
        """
        factors = [
            harmonics @ self._couplings,
            weights,
            features.index_select(1, self._input_order),
        ]
        shapes: list[Any] = [factor.shape for factor in factors]
        shapes.append((len(features), len(self._output_order)))
        summed = _Derivative.apply(RECEIVED, (ends, self._terms, shapes), *factors, None)
        return summed.index_select(1, self._output_order)


def _by_component(irreps: Any) -> torch.Tensor:
    """Return the order of columns that puts the channels of each component side by side."""
    order = []
    for block, columns in zip(irreps, irreps.slices(), strict=True):
        by_channel = torch.arange(columns.start, columns.stop).reshape(block.mul, -1)
        order.append(by_channel.T.ravel())
    return torch.cat(order)


class _Derivative(torch.autograd.Function):
    """Q's derivative by the factor in one slot, which is passed as None."""

    @staticmethod
    def forward(context: Any, slot: int, layout: Any, *factors: Any) -> torch.Tensor:
        """Run the loop for this slot. ``layout`` holds the pairs, the terms and the shapes."""
        context.slot = slot
        context.layout = layout
        context.save_for_backward(*factors)
        ends, terms, shapes = layout
        result = factors[slot - 1].new_zeros(shapes[slot])  # any other factor has the right dtype
        tensors = [result if factor is None else factor for factor in factors]
        arrays = [tensor.detach().contiguous().numpy() for tensor in tensors]
        _accumulate(slot, ends, terms, *arrays)
        return result

    @staticmethod
    def backward(context: Any, *slopes: Any) -> tuple[Any, ...]:
        """Put the incoming gradient in the empty slot, and differentiate by each other one."""
        factors = list(context.saved_tensors)
        derivatives = [None] * 4
        factors[context.slot] = slopes[0]
        for slot in range(4):
            # The first two inputs of `forward` are the slot and the layout.
            if context.needs_input_grad[2 + slot]:
                others = (*factors[:slot], None, *factors[slot + 1 :])
                derivatives[slot] = _Derivative.apply(slot, context.layout, *others)
        return None, None, *derivatives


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
    """Add Q's derivative by the factor in ``slot`` to that factor's array, which starts at zero.

    Each row of ``terms`` (T, 4) holds a count of channels, and their first columns a, b and c in w,
    x and g. Each pair p carries two messages, and in each, atom i receives from atom j.
    """
    for message in range(2 * len(ends)):
        p, side = divmod(message, 2)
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
