import pytest
import torch
import torch.nn.functional as F

from memlayers import dropin
from support.tolerances import assert_close

T, H, D, M = 21, 2, 8, 6
CALLS = [name for name in dropin.__all__ if name != "patch_qwen"]


@pytest.fixture
def normal(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device)


def loop(q, k, v, g, beta=None, scale=D**-0.5, state=None):
    """FLA's definition, for one row."""
    q, k, v, g = (x[0].double() for x in (q, k, v, g))
    state, reads = q.new_zeros(H, D, M) if state is None else state.double(), []
    for t in range(len(q)):
        state, value = state * g[t].exp().view(H, -1, 1), v[t]
        if beta is not None:
            value = beta[0, t, :, None] * (value - torch.einsum("hd,hdm->hm", k[t], state))
        state = state + k[t, :, :, None] * value[:, None]
        reads.append(scale * torch.einsum("hd,hdm->hm", q[t], state))
    return torch.stack(reads)[None], state[None]


def arguments(name, normal):
    given = {"q": normal(1, T, H, D), "k": normal(1, T, H, D) / 4, "v": normal(1, T, H, M)}
    per_channel = name in ("chunk_kda", "chunk_gla")
    given["g"] = F.logsigmoid(normal(1, T, H, D) if per_channel else normal(1, T, H))
    return given | ({} if "gla" in name else {"beta": normal(1, T, H).sigmoid()})


def same(got, want):
    assert_close(
        dict(zip("ys", got, strict=True)), dict(zip("ys", want, strict=True)), torch.float32
    )


@pytest.mark.parametrize("name", CALLS)
def test_defaults_scale_the_query_and_return_no_state(name, normal):
    given = {key: x.requires_grad_() for key, x in arguments(name, normal).items()}
    (got, state), (want, _) = getattr(dropin, name)(**given), loop(**given)
    assert state is None

    def with_gradients(y):
        gradients = torch.autograd.grad(y.square().sum(), list(given.values()))
        return {"y": y} | {f"d_{key}": x for key, x in zip(given, gradients, strict=True)}

    assert_close(with_gradients(got), with_gradients(want), torch.float32)


@pytest.mark.parametrize("v_first", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_packs_carry_states_in_either_layout(name, v_first, normal, device):
    given, start = arguments(name, normal), normal(2, H, D, M)
    y, state = getattr(dropin, name)(
        **given,
        scale=0.7,
        initial_state=start.mT if v_first else start,
        output_final_state=True,
        state_v_first=v_first,
        cu_seqlens=torch.tensor([0, 5, T], device=device),
        cu_seqlens_cpu=torch.tensor([0, 5, T]),
    )
    alone = [
        loop(**{key: x[:, part] for key, x in given.items()}, scale=0.7, state=start[index])
        for index, part in enumerate([slice(5), slice(5, T)])
    ]
    reads, states = zip(*alone, strict=True)
    same((y, state.mT if v_first else state), (torch.cat(reads, 1), torch.cat(states)))


@pytest.mark.parametrize(
    ("name", "lower_bound"),
    [("chunk_gated_delta_rule", None), ("chunk_kda", None), ("chunk_kda", -5.0)],
)
def test_norms_and_gates_in_the_kernel(name, lower_bound, normal):
    q, k, v, g, beta = arguments(name, normal).values()
    log_rate, bias = normal(H), normal(*g.shape[2:])
    got = getattr(dropin, name)(
        *(q, k, v, g, beta, None, None, True, True),
        use_gate_in_kernel=True,
        A_log=log_rate,
        dt_bias=bias.flatten(),
        lower_bound=lower_bound,
        use_beta_sigmoid_in_kernel=True,
        allow_neg_eigval=True,
    )
    rate, raw = log_rate.exp()[:, None], (g + bias).view(1, T, H, -1)
    g = lower_bound * (rate * raw).sigmoid() if lower_bound else -rate * F.softplus(raw)
    same(got, loop(F.normalize(q, dim=-1), F.normalize(k, dim=-1), v, g, 2 * beta.sigmoid()))


def test_other_ways_to_give_a_decay(normal):
    q, k, v, g, beta = arguments("chunk_gated_delta_rule", normal).values()
    gk, gamma = -normal(1, T, H, D).abs(), -normal(H).abs()
    got = dropin.fused_recurrent_gated_delta_rule(q, k, v, g, gk, output_final_state=True)
    same(got, loop(q, k, v, g[..., None] + gk, torch.ones_like(beta)))
    got = dropin.chunk_simple_gla(q, k, v, g_gamma=gamma, output_final_state=True)
    same(got, loop(q, k, v, gamma.expand(1, T, H)))


@pytest.mark.parametrize("name", CALLS)
def test_what_cannot_be_honoured_raises(name, normal):
    call, given = getattr(dropin, name), arguments(name, normal)
    for option in ("cp_context", "head_first", "return_intermediate_states", "gv"):
        with pytest.raises(NotImplementedError, match=option):
            call(**given, **{option: True})
    with pytest.raises(TypeError, match="output_state"):
        call(**given, output_state=True)
