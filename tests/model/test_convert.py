"""The checkpoints and their logits are built here from FLA's names, not by the converter's map."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from memlayers import MemoryForCausalLM, ops
from memlayers.cli import app
from memlayers.model import checkpoint_files
from memlayers.model.convert import convert, load_from_fla
from model.tiny import build_model
from support.tolerances import assert_close

WIDTH, HEADS, DIM, VALUE_DIM, MLP, VOCABULARY, EPS = 24, 2, 8, 16, 256, 30, 1e-3
LAYER = "model.layers.0."
GATED = {
    "model_type": "gated_deltanet",
    "hidden_size": WIDTH,
    "num_hidden_layers": 1,
    "num_heads": HEADS,
    "head_dim": DIM,
    "expand_v": 2,
    "vocab_size": VOCABULARY,
    "norm_eps": EPS,
    "fuse_norm": True,
    "attn": None,
    "auto_map": {"AutoModelForCausalLM": "never.Imported"},
}
MOM = GATED | {"model_type": "mom", "num_memories": 3, "topk": 2, "shared_mem": True}


def projections(config):
    """The names of each memory's k, v, a and b, the shared memory last."""
    if "topk" not in config:
        return ["{}_proj"]
    own = "shared_{{}}" if config.get("single_kv_proj") else "{{}}_proj.{}"
    return [own.format(i) for i in range(3)] + ["shared_{}"] * config["shared_mem"]


def fla_tensors(config):
    keys, values = HEADS * DIM, HEADS * VALUE_DIM
    widths = {"k": keys, "v": values, "a": HEADS, "b": HEADS}
    attn = {name.format(x): (n, WIDTH) for name in projections(config) for x, n in widths.items()}
    attn |= {"q_proj": (keys, WIDTH), "g_proj": (values, WIDTH), "o_proj": (WIDTH, values)}
    attn |= {f"{x}_conv1d": (values if x == "v" else keys, 1, 4) for x in "qkv"}
    attn |= {"o_norm": (VALUE_DIM,)} | ({"gate": (3, WIDTH)} if "topk" in config else {})
    layer = {f"attn.{name}": shape for name, shape in attn.items()}
    layer |= {"attn_norm": (WIDTH,), "mlp_norm": (WIDTH,), "mlp.down_proj": (WIDTH, MLP)}
    layer |= dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (MLP, WIDTH))
    shapes = {LAYER + name: shape for name, shape in layer.items()} | {"model.norm": (WIDTH,)}
    shapes |= dict.fromkeys(["model.embeddings", "lm_head"], (VOCABULARY, WIDTH))
    torch.manual_seed(0)
    tensors = {f"{name}.weight": torch.randn(s) * s[-1] ** -0.5 for name, s in shapes.items()}
    return tensors | {f"{LAYER}attn.{x}": torch.randn(HEADS) - 1 for x in ("A_log", "dt_bias")}


def fla_logits(config, tensors, ids):
    w = {name.removeprefix(LAYER).removesuffix(".weight"): x for name, x in tensors.items()}

    def norm(x, name):
        return F.rms_norm(x, w[name].shape, w[name], EPS)

    def read(x, name):
        def convolved(part, projection):
            y = F.pad((x @ w[f"attn.{projection}"].T).T, (3, 0))
            y = F.conv1d(y, w[f"attn.{part}_conv1d"], groups=len(y))
            return F.silu(y.T).reshape(1, len(x), HEADS, -1)

        q, k, v = convolved("q", "q_proj"), *(convolved(p, name.format(p)) for p in "kv")
        q, k = (y * (y.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for y in (q, k))
        a, b = (x[None] @ w[f"attn.{name.format(part)}"].T for part in "ab")
        decay = -w["attn.A_log"].exp() * F.softplus(a + w["attn.dt_bias"])
        return ops.delta(q * DIM**-0.5, k, v, b.sigmoid(), log_decay=decay)[0][0]

    x = w["model.embeddings"][ids]
    h, shares = norm(x, "attn_norm"), torch.ones(len(ids), len(projections(config)))
    if "topk" in config:
        top, chosen = (h @ w["attn.gate"].T).topk(2)
        shares[:, :3] = torch.zeros(len(ids), 3).scatter(1, chosen, top.softmax(1))
    y = torch.zeros(len(ids), HEADS, VALUE_DIM)
    for share, name in zip(shares.T, projections(config), strict=True):
        y[share > 0] += share[share > 0, None, None] * read(h[share > 0], name)
    x = (
        x
        + (norm(y, "attn.o_norm").flatten(1) * F.silu(h @ w["attn.g_proj"].T)) @ w["attn.o_proj"].T
    )
    h = norm(x, "mlp_norm")
    x = x + (F.silu(h @ w["mlp.gate_proj"].T) * (h @ w["mlp.up_proj"].T)) @ w["mlp.down_proj"].T
    return norm(x, "model.norm") @ w["lm_head"].T


def write(folder, config=GATED, tensors=None):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(fla_tensors(config) if tensors is None else tensors, folder / "model.safetensors")
    return folder


def assert_logits(model, config, tensors):
    ids = torch.randperm(VOCABULARY)
    want = fla_logits(config, tensors, ids)
    assert_close({"logits": model(ids[None]).logits[0]}, {"logits": want}, torch.float32)


@pytest.mark.parametrize(
    "config", [GATED, MOM, MOM | {"shared_mem": False}, MOM | {"single_kv_proj": True}]
)
def test_the_command_gives_a_model_with_the_same_logits(tmp_path, config):
    source = write(tmp_path / "fla", config)
    (source / "tokenizer.json").write_text("{}")
    result = CliRunner().invoke(app, ["convert", str(source), str(tmp_path / "ours"), "--json"])
    assert json.loads(result.stdout)["from"] == config["model_type"]
    assert (tmp_path / "ours" / "tokenizer.json").exists()
    assert_logits(MemoryForCausalLM.from_pretrained(tmp_path / "ours"), config, fla_tensors(config))


def test_an_older_file_in_pickled_shards(tmp_path):
    config = MOM | {"model_type": "mom_gated_deltanet", "tie_word_embeddings": True}
    config["num_experts"] = config.pop("num_memories")
    tensors = fla_tensors(config)
    tensors["lm_head.weight"] = tensors["model.embeddings.weight"]
    old, gate = tensors | {f"{LAYER}attn.D": torch.ones(HEADS)}, f"{LAYER}mlp.gate_proj.weight"
    old[gate] = torch.cat([old[gate], old.pop(f"{LAYER}mlp.up_proj.weight")])
    shards = {name: f"{index % 2}.bin" for index, name in enumerate(old)}
    for shard in set(shards.values()):
        torch.save({name: x for name, x in old.items() if shards[name] == shard}, tmp_path / shard)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert_logits(load_from_fla(tmp_path), config, tensors)


def test_gated_deltanet_goes_back_bit_for_bit(tmp_path):
    tensors = {name: x.bfloat16() for name, x in fla_tensors(GATED).items()}
    convert(write(tmp_path / "fla", GATED, tensors), tmp_path / "ours")
    convert(tmp_path / "ours", tmp_path / "back")
    torch.testing.assert_close(
        load_file(tmp_path / "back" / "model.safetensors"), tensors, rtol=0, atol=0
    )


@pytest.mark.parametrize(
    "options", [{"num_key_heads": 1, "conv_size": 0}, {"tie_word_embeddings": True}]
)
def test_our_options_survive_the_round_trip(tmp_path, options):
    model, ids = build_model("gated_deltanet", **options), torch.arange(9)[None]
    model.save_pretrained(tmp_path / "ours")
    convert(tmp_path / "ours", tmp_path / "fla")
    assert torch.equal(load_from_fla(tmp_path / "fla")(ids).logits, model(ids).logits)


@pytest.mark.parametrize("prefix", ["", "hub:"])
def test_a_hub_name_fetches_no_code(prefix, tmp_path, monkeypatch):
    hub, asked = {"someone/model": write(tmp_path / "cache")}, []
    monkeypatch.setattr(
        checkpoint_files,
        "snapshot_download",
        lambda name, allow_patterns: asked.extend(allow_patterns) or hub[name],
    )
    assert_logits(load_from_fla(f"{prefix}someone/model"), GATED, fla_tensors(GATED))
    assert asked and not any(pattern.endswith((".py", ".bin*")) for pattern in asked)


@pytest.mark.parametrize(
    "option",
    [
        {"model_type": "gla"},
        {"attn": {"layers": [0]}},
        {"allow_neg_eigval": True},
        {"use_gate": False},
        {"hidden_act": "gelu"},
        {"capacity": 1.25},
        {"a_future_option": 2},
    ],
)
def test_an_unsupported_option_is_named(tmp_path, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        convert(write(tmp_path / "fla", GATED | option), tmp_path / "ours")
    assert [path.name for path in tmp_path.iterdir()] == ["fla"]


def test_every_tensor_is_accounted_for(tmp_path):
    tensors = fla_tensors(GATED) | {"extra.bias": torch.ones(1), "model.norm.weight": torch.ones(1)}
    del tensors["lm_head.weight"]
    with pytest.raises(ValueError, match=r"missing .lm_head.*unexpected .extra.*shape .model.norm"):
        load_from_fla(write(tmp_path / "fla", GATED, tensors))


class NotATensor:
    pass


def test_damaged_files_other_objects_and_other_models_are_refused(tmp_path):
    source = write(tmp_path / "fla")
    with pytest.raises(FileExistsError):
        convert(source, source)
    weights = source / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ValueError, match="cut off"):
        load_from_fla(source)
    weights.unlink()
    torch.save({"weight": NotATensor()}, source / "pytorch_model.bin")
    with pytest.raises(ValueError, match="other than tensors"):
        load_from_fla(source)
    build_model("mom").save_pretrained(tmp_path / "mom")
    with pytest.raises(ValueError, match="this one has mom"):
        convert(tmp_path / "mom", tmp_path / "out")
