import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, kl_divergence
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from tests.ops.test_head import TRANSFORMS
from tetherlm.ops.head_kl import Head, head_kl, kl_of_logits
from tetherlm.ops.logits import LogitTransform

SAME = LogitTransform()
# A width of 0 stands for a model on the plain path, whose rows are its logits.
HEADS = st.tuples(st.sampled_from([0, 3, 7]), st.integers(0, 150), st.booleans(), TRANSFORMS)


def random_head(tokens, vocabulary, width, padding, biased, transform):
    size = vocabulary + padding
    if not width:
        return Head(torch.randn(tokens, size), None, None, transform)
    bias = torch.randn(size) if biased else None
    return Head(torch.randn(tokens, width), torch.randn(size, width), bias, transform)


def whole_logits(head):
    return head.transform(head.rows if head.weight is None else functional.linear(*head[:3]))


@given(st.integers(1, 9), st.integers(2, 500), st.integers(1, 4000), HEADS, HEADS)
def test_values_and_gradients_equal_the_plain_formula(tokens, vocabulary, tile, of_student, of_teacher):
    torch.manual_seed(vocabulary)
    student, teacher = (random_head(tokens, vocabulary, *one) for one in (of_student, of_teacher))
    inputs = [part.requires_grad_() for part in student[:3] if part is not None]
    (tiled, entropy), logits = head_kl(student, teacher, tile), whole_logits(student)
    plain = kl_of_logits(logits, whole_logits(teacher))
    torch.testing.assert_close(tiled, plain, atol=1e-4, rtol=1e-4)
    shared = Categorical(logits=logits[:, : teacher.vocab_size].detach())
    torch.testing.assert_close(entropy, shared.entropy(), atol=1e-4, rtol=1e-4)
    grad = torch.randn(tokens)
    gradients = [torch.autograd.grad(result, inputs, grad) for result in (tiled, plain)]
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-3)


def test_the_plain_formula_equals_torch_distributions():
    student, teacher = torch.randn(2, 11, 40, generator=torch.Generator().manual_seed(0))
    expected = kl_divergence(Categorical(logits=student), Categorical(logits=teacher))
    torch.testing.assert_close(kl_of_logits(student, teacher), expected)


def test_a_token_that_both_rule_out_adds_nothing():
    student, teacher = (
        Head(torch.tensor([chances]).log(), None, None, SAME) for chances in ([0.5, 0, 0.5], [0.25, 0, 0.75])
    )
    assert head_kl(student, teacher, 1)[0].item() == pytest.approx(math.log(4 / 3) / 2, abs=1e-6)


def test_equal_heads_give_exactly_zero():
    head = random_head(5, 700, 4, 0, True, LogitTransform(cap=3.0, temperature=0.7))
    assert head_kl(head, head, 1)[0].tolist() == [0] * 5


def test_no_tensor_is_as_large_as_the_matrix_of_logits():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operation, _, arguments=(), keywords=None):
            result = operation(*arguments, **keywords or {})
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.numel())
            return result

    student, teacher = (random_head(64, 2048, width, 0, False, SAME) for width in (2, 3))
    student.weight.requires_grad_()
    with Largest() as largest:
        head_kl(student, teacher, 2**14)[0].sum().backward()
    assert largest.size == 2**13
