"""What PyTorch expects of an operator: with autograd, fake tensors and the dispatcher."""

from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from support.cases import RULES, Case, call, evaluate, expected, make_inputs, on_backends

SHORT = [Case(rule, length=5) for rule in RULES]
RICH = Case(
    "bayesian",
    "rotation",
    groups=2,
    width=96,
    carry=True,
    diagnostics=True,
    length=6,
    borders=(0, 2, 5),
)
SMALL_RICH = replace(RICH, dim=8, width=8, groups=1, borders=None, batch=1)


@on_backends(SHORT, interpreted=SHORT[1:2])
def test_a_second_derivative_is_refused_not_left_incomplete(case):
    inputs = make_inputs(case)
    inputs["k"].requires_grad_()
    with pytest.raises(RuntimeError, match="second derivatives, which need backend='reference'"):
        torch.autograd.grad(call(case, inputs)["y"].sum(), inputs["k"], create_graph=True)


@on_backends(SHORT[1:], interpreted=SHORT[1:2])
def test_forward_mode_is_refused_not_dropped(case):
    inputs = make_inputs(case)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="need backend='reference'"):
        call(case, inputs | {"v": forward_ad.make_dual(inputs["v"], inputs["v"].clone())})


@pytest.mark.parametrize("rule", RULES)
def test_the_reference_has_forward_and_second_derivatives(rule):
    case = Case(rule, "rotation", "reference", torch.float64, 1, 2, 1, 1, dim=2, width=1)
    inputs = make_inputs(case)
    leaves = [x.requires_grad_() for x in inputs.values()]

    def results(*leaves):
        return tuple(call(case, dict(zip(inputs, leaves, strict=True))).values())

    torch.manual_seed(0)
    assert torch.autograd.gradcheck(results, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(results, leaves, fast_mode=True)


@on_backends(
    [SHORT[1], RICH, replace(SHORT[2], length=0)],
    interpreted=[replace(SHORT[2], batch=1, diagnostics=True)],
)
def test_results_may_be_changed_in_place(case):
    inputs = make_inputs(case)
    got = evaluate(case, inputs, lambda *args: {n: x.mul_(2) for n, x in call(*args).items()})
    torch.testing.assert_close(inputs, make_inputs(case), rtol=0, atol=0)
    want = evaluate(case, inputs, lambda *args: {n: x * 2 for n, x in call(*args).items()})
    torch.testing.assert_close(got, want)


@on_backends(SHORT[1:], interpreted=[replace(SHORT[2], batch=1)])
def test_a_kept_graph_gives_its_gradients_again_and_leaves_the_given_ones_alone(case):
    inputs = make_inputs(case)
    leaves = [x.requires_grad_() for x in inputs.values()]
    results = list(call(case, inputs).values())
    ones = [torch.ones_like(x) for x in results]
    first = torch.autograd.grad(results, leaves, ones, retain_graph=True)
    assert all((x == 1).all() for x in ones)
    torch.testing.assert_close(torch.autograd.grad(results, leaves, ones), first)


@pytest.mark.parametrize("name", ["q", "angle", "obs_var", "log_carry", "mean", "cov"])
def test_one_argument_alone_gets_its_gradient(name):
    inputs = make_inputs(SMALL_RICH)

    def with_the_rest_frozen(case, leaves):
        results = call(case, {n: x if n == name else x.detach() for n, x in leaves.items()})
        return {"all": torch.cat([x.flatten() for x in results.values()])}

    got = evaluate(SMALL_RICH, inputs, with_the_rest_frozen)
    SMALL_RICH.assert_close(got, expected(SMALL_RICH, inputs, function=with_the_rest_frozen))


@on_backends([SHORT[1], RICH], interpreted=[RICH])
def test_fake_tensors_get_the_real_shapes_and_types(case):
    inputs = make_inputs(case)
    with FakeTensorMode() as mode:
        leaves = {
            n: mode.from_tensor(x).requires_grad_(x.is_floating_point()) for n, x in inputs.items()
        }
        fakes = call(case, leaves)
        sum(x.sum() for x in fakes.values()).backward()
    assert leaves["k"].grad.shape == inputs["k"].shape
    for name, x in call(replace(case, backend="chunked"), inputs).items():
        assert (fakes[name].shape, fakes[name].dtype) == (x.shape, x.dtype), name


class Operators(TorchDispatchMode):
    """Records each call of one of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "memlayers":
            self.calls.append((operator, tree_map_only(torch.Tensor, torch.Tensor.detach, args)))
        return operator(*args, **kwargs or {})


@on_backends([SHORT[0], RICH], interpreted=[replace(SHORT[2], batch=1)])
def test_the_operators_keep_to_their_schemas_and_fakes(case, monkeypatch):
    """None changes or returns an input, and the compiler is told the true strides."""
    inputs = make_inputs(case)
    with monkeypatch.context() as patch, Operators() as seen:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        evaluate(case, inputs)
    assert len(seen.calls) >= 2
    for operator, args in seen.calls:
        torch.library.opcheck(operator, args, test_utils=("test_schema", "test_faketensor"))
