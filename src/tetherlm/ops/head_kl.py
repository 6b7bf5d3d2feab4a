"""The exact KL between two models' next tokens, with both output layers run a tile at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tetherlm.ops.autograd import Context, gradient_buffer
from tetherlm.ops.head import head_gradients, tile_columns
from tetherlm.ops.linear import linear
from tetherlm.ops.logits import LogitTransform

# Some models rule a token out with a logit of -inf, and the difference of two such is not a number.
_LOWEST_LOGIT = -1e9


class Head(NamedTuple):
    """Logits that are not yet computed: `transform(rows @ weight.T + bias)`.

    With no `weight`, the `rows` are that product already.
    """

    rows: Tensor
    weight: Tensor | None
    bias: Tensor | None
    transform: LogitTransform

    @property
    def vocab_size(self) -> int:
        return self.rows.shape[1] if self.weight is None else len(self.weight)

    def logits(self, columns: slice) -> Tensor:
        if self.weight is None:
            return self.transform(self.rows[:, columns].float().clamp(min=_LOWEST_LOGIT))
        bias = None if self.bias is None else self.bias[columns]
        return self.transform(linear(self.rows, self.weight[columns], bias))


def head_kl(student: Head, teacher: Head, tile: int) -> tuple[Tensor, Tensor]:
    """Float32 `(N,)`: KL(student || teacher) for each row, and the student's entropy, which has no gradient.

    About `tile` logits exist at once, and backward computes them again. The teacher gets no gradient.
    A student's columns beyond the teacher's are padding, and are left out.
    """
    return _TiledKl.apply(*student, teacher, tile // 2)


def kl_of_logits(student: Tensor, teacher: Tensor) -> Tensor:
    """The plain twin of `head_kl`, for whole matrices of logits."""
    shared = min(student.shape[1], teacher.shape[1])
    ours, theirs = student[:, :shared].log_softmax(-1), teacher.log_softmax(-1)[:, :shared]
    return (ours.exp() * (ours - theirs)).sum(-1)


def _softmax_parts(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The logsumexp and the softmax. Both models use this, so that equal logits give a KL of exactly 0."""
    top = logits.amax(1, keepdim=True)
    weights = (logits - top).exp_()
    total = weights.sum(1, keepdim=True)
    return (top + total.log())[:, 0], weights.div_(total)


class _TiledKl(torch.autograd.Function):
    """With logits s and t, and p = softmax(s): KL = E_p[s - t] - logsumexp(s) + logsumexp(t)."""

    @staticmethod
    def forward(
        ctx: Context,
        rows: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        transform: LogitTransform,
        teacher: Head,
        tile: int,
    ) -> tuple[Tensor, Tensor]:
        student = Head(rows, weight, bias, transform)
        shared = min(student.vocab_size, teacher.vocab_size)
        tiles, sums = tile_columns(len(rows), tile, shared), []
        for columns in tiles:
            ours, theirs = student.logits(columns), teacher.logits(columns)
            (mass, shares), (their_mass, _) = _softmax_parts(ours), _softmax_parts(theirs)
            gap = torch.sub(ours, theirs, out=theirs).mul_(shares).sum(1)
            sums.append(torch.stack([mass, their_mass, gap, ours.mul_(shares).sum(1)]))
        masses, their_masses, gaps, means = torch.stack(sums, 1)
        logsumexp, their_logsumexp = masses.logsumexp(0), their_masses.logsumexp(0)
        for columns in tile_columns(len(rows), tile, teacher.vocab_size, start=shared):
            their_logsumexp = their_logsumexp.logaddexp(teacher.logits(columns).logsumexp(1))
        shares = masses.softmax(0)
        gap, entropy = (shares * gaps).sum(0), (shares * (logsumexp - means)).sum(0)
        ctx.save_for_backward(rows, weight, bias, logsumexp, gap)
        ctx.notes = transform, teacher, tiles, None if weight is None else gradient_buffer(weight)
        ctx.mark_non_differentiable(entropy)
        return gap - logsumexp + their_logsumexp, entropy

    @staticmethod
    def backward(ctx: Context, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, bias, logsumexp, gap = ctx.saved_tensors
        transform, teacher, tiles, buffer = ctx.notes
        student = Head(rows, weight, bias, transform)

        def tile_gradients() -> Iterator[tuple[slice, Tensor]]:
            """The KL's gradient for the student's logits is p * (s - t - E_p[s - t])."""
            for columns in tiles:
                ours = student.logits(columns)
                surplus = (ours - teacher.logits(columns)).sub_(gap[:, None])
                surplus.mul_(grad[:, None] * transform.slope(ours))
                yield columns, surplus.mul_(ours.sub_(logsumexp[:, None]).exp_()).to(rows.dtype)

        if weight is not None:
            return *head_gradients(ctx, rows, weight, bias, buffer, tile_gradients()), None, None, None
        for_rows = torch.zeros_like(rows)
        for columns, for_raw in tile_gradients():
            for_rows[:, columns] = for_raw
        return for_rows, None, None, None, None, None
