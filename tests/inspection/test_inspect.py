import json
import re
from html.parser import HTMLParser

import pytest
import torch
import torch.nn.functional as F
from typer.testing import CliRunner

from layers.builders import randomise
from memlayers import MemoryConfig, MemoryForCausalLM
from memlayers.cli import app
from memlayers.evaluation import perplexity
from memlayers.inspection.summary import summarise
from memlayers.inspection.trace import LayerTrace, Trace, trace_model
from memlayers.training.documents import Piece
from memlayers.training.tokenizer import learn_tokenizer

MARKUP = (
    '</script><img src=x onerror="alert(1)"> &amp; {{ 1 }} <!-- é 記憶 🙂\n\n <|endoftext|> \x1b'
)


def build(*mixers):
    torch.manual_seed(0)
    sizes = {"vocab_size": 300, "num_hidden_layers": len(mixers), "mixers": list(mixers)}
    return randomise(MemoryForCausalLM(MemoryConfig.from_preset("mom", "tiny", **sizes)))


def invoke(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(scope="module")
def tokenizer():
    # Markup becomes whole tokens, which then stand among the memories' favourites.
    tokenizer = learn_tokenizer([Piece("a b c", True)], 300)
    tokenizer.add_tokens(["</script>", "<img src=x"])
    return tokenizer


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.tags, self.text, self.in_text = path.read_text("utf-8"), [], "", False
        self.feed(self.source)
        self.layers = json.loads(re.search("const layers = (.*);", self.source)[1])

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.in_text |= ("id", "text") in attributes

    def handle_endtag(self, tag):
        self.in_text &= tag != "div"

    def handle_data(self, data):
        self.text += data * self.in_text


def test_a_trace_holds_what_the_layers_report_for_each_window(device, monkeypatch):
    monkeypatch.setattr(perplexity, "STEP_TOKENS", 4)
    model = build("attention", "mom_bayesian", "gated_deltanet").to(device)
    texts = [torch.randint(300, (length,)) for length in (4, 1, 17)]
    trace = trace_model(model, texts, context=10)
    assert trace.ids.tolist() == texts[0][:-1].tolist() + texts[2][:-1].tolist()
    assert trace.resets == [0, 3, 13] and trace.loss.isnan().nonzero().tolist() == [[0], [3]]
    routed, plain = trace.layers
    assert (routed.number, plain.memories, plain.diagnostics) == (1, None, {})

    ids, block = texts[2][:11].to(device), model.model.layers[1]
    assert not block.mixer._forward_hooks and not block.mixer._forward_pre_hooks
    with torch.no_grad():
        output = model(ids[None, :-1], output_hidden_states=True)
        layer = block.mixer(block.mixer_norm(output.hidden_states[1]), diagnostics=True)
    assert routed.memories[3:13].tolist() == layer.memories[0].tolist()
    got = routed.diagnostics | {"loss": trace.loss[1:]}
    expected = {name: x[0].mean((1, 2, 3)) for name, x in layer.diagnostics._asdict().items()}
    expected["loss"] = F.cross_entropy(output.logits[0], ids[1:], reduction="none")
    for name, values in expected.items():
        torch.testing.assert_close(got[name][3:13], values.cpu(), rtol=1e-3, atol=1e-4)


def test_shares_and_favourites(tokenizer):
    a, b, c = tokenizer.encode("a b c")
    memories = torch.tensor([[0, 1]] * 5 + [[2, 1]] * 3)
    layer = LayerTrace(0, "mom", 4, memories, {})
    trace = Trace(torch.tensor([a, b, b, b, b, c, c, c]), torch.zeros(8), [0], [layer])
    (figures,) = summarise(trace, tokenizer)["layers"]
    assert figures["shares"] == [5 / 16, 8 / 16, 3 / 16, 0]
    favourites = [[tuple(one.values()) for one in row] for row in figures["favourites"]]
    assert favourites == [[(" b", 4, 4), ("a", 1, 1)], [], [(" c", 3, 3)], []]


@pytest.mark.parametrize(
    ("mixer", "measures"),
    [("mom_bayesian", "gain loss memories surprise variance"), ("kda", "loss")],
)
def test_the_users_text_stays_text(tokenizer, tmp_path, mixer, measures):
    folder, out, file = tmp_path / "<b> model", tmp_path / "new" / "a.html", tmp_path / "a b.txt"
    for part in (tokenizer, build(mixer)):
        part.save_pretrained(folder)
    file.write_bytes(MARKUP.replace("\n", "\r\n").encode("utf-8-sig"))
    figures = json.loads(invoke(folder, file, "--out", out, "--context", 30, "--json").stdout)
    page = Page(out)
    assert page.text == MARKUP.replace("\x1b", "␛")
    assert page.tags.count("script") == 1 and not {"img", "b", "link"} & set(page.tags)
    assert sorted(page.layers[0]) == measures.split()
    assert {len(values) for values in page.layers[0].values()} == {figures["tokens"]}

    assert mixer in invoke(folder, MARKUP, "--out", out, "--context", 30).stdout
    assert Page(out).source == page.source
    assert "not a page of ours" in invoke(folder, file, "--out", file).stderr
    assert "utf-8" in invoke(folder, "caf\udce9 noir", "--out", out).stderr
    assert "no such file" in invoke(folder, "missing.txt", "--out", out).stderr


def test_a_model_without_memories_is_refused():
    with pytest.raises(ValueError, match="no memory layer"):
        trace_model(build("attention"), [torch.arange(5)])
