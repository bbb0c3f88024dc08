"""What every mixer promises, on every back end."""

import copy

import pytest
import torch

from layers.builders import WIDTH, assert_close, build_layer, noise
from memlayers.layers import PRESETS, MemoryState

ON_GPU = torch.cuda.is_available()
BACKENDS = ["chunked", "triton"] if ON_GPU else ["chunked"]
VARIANTS = {
    "rotation": ("mom_bayesian", {"dynamics": "rotation", "noise_groups": 2}),
    "carry": ("bayesian", {"dynamics": "diagonal", "carry": 0.5, "prior_var": 3.0}),
    "wide-values": ("mom", {"expand_v": 1.5, "num_key_heads": 1, "shared_memory": False}),
}
MIXERS = {
    **{
        f"{name}-{backend}": (name, {"backend": backend})
        for name in PRESETS
        for backend in BACKENDS
    },
    **{name: (preset, rest | {"backend": "chunked"}) for name, (preset, rest) in VARIANTS.items()},
    "no-convolution": ("gated_deltanet", {"conv_size": 0, "backend": BACKENDS[-1]}),
    "mom_bayesian-reference": ("mom_bayesian", {"backend": "reference"}),
    "attention": ("attention", {}),
}


@pytest.fixture(params=MIXERS)
def layer(request, device):
    preset, options = MIXERS[request.param]
    return build_layer(preset, **options).to(device)


def same(got, expected, layer, dtype=torch.float32, gradient=False):
    bayesian = hasattr(layer, "config") and layer.config.rule == "bayesian"
    assert_close(got, expected, dtype, bayesian=bayesian, gradient=gradient)


def floats(state):
    return [part for part in state or () if part is not None and part.is_floating_point()]


def same_state(got, expected, layer):
    for part, reference in zip(floats(got), floats(expected), strict=True):
        same(part, reference, layer)


def run_both_ways(layer, x, autocast=False, **inputs):
    """The outputs, and the gradients of a random projection of them."""
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        out = layer(x, **inputs)
    outputs = [out.hidden, out.balance_loss, *floats(out.state)]
    loss = sum((part * noise(*part.shape, device=x.device, seed=2)).sum() for part in outputs)
    return outputs, torch.autograd.grad(loss, [x, *layer.parameters()])


def check_against_reference(layer, x, dtype, **inputs):
    exact = copy.deepcopy(layer).to("cpu", torch.float64)
    exact.backend = "reference"
    on_cpu = {name: part.cpu() if torch.is_tensor(part) else part for name, part in inputs.items()}
    expected = run_both_ways(exact, x.to("cpu", torch.float64), **on_cpu)
    got = run_both_ways(layer, x, autocast=dtype == torch.bfloat16, **inputs)
    if dtype == torch.bfloat16:
        # A bias's gradient is a few sums that mostly cancel, so the weights' count as one vector.
        got, expected = (
            (outputs, [gradients[0], torch.cat([part.flatten() for part in gradients[1:]])])
            for outputs, gradients in (got, expected)
        )
    for gradient in (False, True):
        for part, reference in zip(got[gradient], expected[gradient], strict=True):
            same(part.cpu(), reference, layer, dtype, gradient)


def test_outputs_states_and_gradients_match_the_float64_reference(layer, device):
    check_against_reference(layer, noise(2, 67, WIDTH, device=device), torch.float32)


def test_a_training_pack_under_autocast_matches_the_float64_reference(layer, device):
    layer = layer.bfloat16().float()  # so that both start from the same rounded numbers
    x = noise(2, 24, WIDTH, device=device, dtype=torch.bfloat16).float()
    cu_seqlens = torch.tensor([0, 7, 24, 25, 45, 45, 45], device=device, dtype=torch.int32)
    check_against_reference(layer, x, torch.bfloat16, cu_seqlens=cu_seqlens, return_state=False)


@pytest.mark.skipif(ON_GPU, reason="on a GPU, every test runs the kernels")
@pytest.mark.parametrize(
    ("preset", "conv_size"), [("gated_deltanet", 4), ("gated_deltanet", 0), ("mom_bayesian", 4)]
)
def test_the_kernels_match_the_reference_in_the_interpreter(preset, conv_size):
    pytest.importorskip("triton")
    layer = build_layer(preset, backend="triton", num_heads=1, head_dim=16, conv_size=conv_size)
    check_against_reference(layer, noise(1, 6, WIDTH), torch.float32)


def test_later_tokens_and_other_rows_change_nothing(layer, device):
    x = noise(2, 20, WIDTH, device=device).requires_grad_()
    changed = noise(2, 20, WIDTH, device=device, seed=3)
    changed[1, :11] = x[1, :11].detach()
    before = layer.train()(x).hidden[1, :11]
    same(layer(changed).hidden[1, :11], before, layer)
    (gradient,) = torch.autograd.grad(before.sum(), x)
    assert gradient[1, :11].all() and not gradient[0].any() and not gradient[1, 11:].any()


@torch.no_grad()
def test_padding_is_as_if_absent(layer, device):
    rows = ["00011111", "11111000", "01100111", "00000000"]
    mask = torch.tensor([list(map(int, row)) for row in rows], device=device)
    real = mask.bool()
    x = noise(4, 8, WIDTH, device=device).masked_fill(~real[..., None], torch.nan)
    more = noise(4, 2, WIDTH, device=device, seed=4)
    padded = layer(x, attention_mask=mask)
    continued = layer(more, padded.state).hidden
    assert not padded.hidden[~real].any()
    for row in range(4):
        alone = layer(torch.cat([x[row, real[row]], more[row]])[None]).hidden[0]
        same(torch.cat([padded.hidden[row, real[row]], continued[row]]), alone, layer)
    if isinstance(padded.state, MemoryState):
        same_state(padded.state.select(torch.tensor([3])), layer(x[:1, :0]).state, layer)


@torch.no_grad()
def test_packed_sequences_are_as_if_alone(layer, device):
    x = noise(2, 10, WIDTH, device=device)
    lengths = [2, 0, 1, 7, 6, 4, 0]
    alone = [layer(part[None]) for part in x.flatten(0, 1).split(lengths)]
    expected = torch.cat([out.hidden[0] for out in alone]).view_as(x)
    balance = sum(out.balance_loss * n for out, n in zip(alone, lengths, strict=True)) / 20
    cu_seqlens = torch.tensor([0, *lengths], device=device).cumsum(0)
    positions = torch.cat([torch.arange(n, device=device) for n in lengths]).view(2, 10)
    for packing in ({"cu_seqlens": cu_seqlens}, {"position_ids": positions}):
        out = layer(x, return_state=False, **packing)
        assert out.state is None
        same(out.hidden, expected, layer)
        same(out.balance_loss, balance, layer)
    if isinstance(alone[0].state, MemoryState):
        state = layer(x, cu_seqlens=cu_seqlens).state
        for index, out in enumerate(alone):
            same_state(state.select(torch.tensor([index])), out.state, layer)


def test_tokens_past_the_last_border_are_padding(layer, device):
    x = noise(1, 9, WIDTH, device=device)
    x[:, 6:] = torch.nan
    cu_seqlens = torch.tensor([0, 2, 6], device=device)
    (hidden, _), gradients = run_both_ways(layer, x, cu_seqlens=cu_seqlens, return_state=False)
    assert not hidden[:, 6:].any() and not gradients[0][:, 6:].any()
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("layout", ["rows", "pack", "padded pack"])
def test_nan_in_one_sequence_leaves_the_others_alone(layer, layout, device):
    x = noise(3, 9, WIDTH, device=device)
    shape, inputs = x.shape, {}
    if layout != "rows":
        shape = (1, 27, WIDTH)
        inputs = {"cu_seqlens": torch.arange(0, 28, 9, device=device), "return_state": False}
    if layout == "padded pack":
        inputs["attention_mask"] = torch.arange(27, device=device)[None] % 9 != 4

    def other_sequences():
        outputs, gradients = run_both_ways(layer, x.view(shape), **inputs)
        return [part.view_as(x)[::2] for part in (outputs[0], gradients[0])]

    clean = other_sequences()
    x[1, [0, -1]] = torch.nan
    for got, expected in zip(other_sequences(), clean, strict=True):
        same(got, expected, layer)
    assert layer(x.view(shape), **inputs).hidden.view_as(x)[1, -1].isnan().all()


@pytest.mark.gpu
def test_new_lengths_compile_no_kernel_and_never_wait(layer, monkeypatch):
    if getattr(layer, "backend", None) != "triton":
        pytest.skip("has no kernels")
    started = {}
    monkeypatch.setattr("memlayers.ops.kernels.launch._starters", started)

    def pack(length):
        borders = torch.tensor([0, 3, length, 2 * length], device="cuda", dtype=torch.int32)
        return noise(2, length, WIDTH, device="cuda").requires_grad_(), borders

    def train(x, cu_seqlens):
        with torch.autocast("cuda", torch.bfloat16):
            out = layer(x, cu_seqlens=cu_seqlens, return_state=False)
        (out.hidden.square().sum() + out.balance_loss).backward()

    train(*pack(24))
    forms, packs = len(started), [pack(length) for length in (5, 64, 333)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in packs:
            train(*batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(started) == forms > 0


def test_a_sequence_cut_anywhere_is_as_if_uncut(layer, device):
    """The first piece is shorter than the convolution, and gradients cross every cut."""
    x = noise(2, 106, WIDTH, device=device).requires_grad_()
    whole, state, pieces = layer(x), None, []
    for piece in x.split([1, 1, 0, 2, 100, 2], 1):
        hidden, state, *_ = layer(piece, state)
        pieces.append(hidden)
    same(torch.cat(pieces, 1), whole.hidden, layer)
    same_state(state, whole.state, layer)
    cotangent, leaves = noise(*x.shape, device=device, seed=5), [x, *layer.parameters()]
    cut = torch.autograd.grad(torch.cat(pieces, 1), leaves, cotangent)
    uncut = torch.autograd.grad(whole.hidden, leaves, cotangent)
    for got, expected in zip(cut, uncut, strict=True):
        same(got, expected, layer, gradient=True)


def test_a_given_state_is_unchanged_and_gets_gradients(layer, device):
    with torch.no_grad():
        state = layer(noise(2, 5, WIDTH, device=device)).state
    kept = [part.clone() for part in floats(state)]
    leaves = [part.requires_grad_() for part in floats(state)]
    hidden = layer(noise(2, 3, WIDTH, device=device, seed=6), state).hidden
    assert all(gradient.any() for gradient in torch.autograd.grad(hidden.sum(), leaves))
    assert all(map(torch.equal, leaves, kept))
