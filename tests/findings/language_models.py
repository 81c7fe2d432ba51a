"""Small language models with a silent fault, and healthy ones that look like them. See `programs.py`."""

from tests.findings.programs import loop, using

TEXT = """
text = torch.randint(2, 12, (4, 8, 9))
padded = text * (torch.arange(9) < torch.randint(2, 7, (4, 8, 1)))
future = nn.Transformer.generate_square_subsequent_mask(8)
def pairs(text):
    return [(rows[:, :-1], rows[:, 1:]) for rows in text]
data = pairs(text)
def by_hand(x, keys, mask):
    return (x @ keys.mT / 4 + mask).softmax(-1) @ keys
def fused(x, keys, **options):
    return F.scaled_dot_product_attention(x[:, None], keys[:, None], keys[:, None], **options)[:, 0]
"""
LOSS = "F.cross_entropy(model(x).flatten(0, 1), y.flatten())"
PADDED = "data = pairs(padded)\n"
TWO_ROWS = "text[:] = torch.arange(2, 11); data = pairs(text[:, :2])\n"
LAYER = "layer=nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)"
RECURRENT = "rnn=nn.GRU(8, 8, batch_first=True)"
TRANSLATOR = "net=nn.Transformer(8, 2, 1, 1, 8, batch_first=True)"


def writer(body, parts=""):
    """`body` computes the hidden states from the model `m`, the tokens `x` and their embeddings `h`."""
    forward = f"lambda m, x: m.out((lambda h: {body})(m.embed(x) / 2))"
    return TEXT + using(f"Net({forward}, embed=nn.Embedding(12, 8), out=nn.Linear(8, 12), {parts})")


CAUSAL = writer("m.layer(h, future)", LAYER)
# As in Hugging Face's eager attention, a position that is masked from all attends to all.
LEFT_PADDED = writer("by_hand(h, h, future.masked_fill(x[:, None] == 0, -1e30).clamp(min=-1e30))")

FAULTY = {
    "shifted_twice": (
        CAUSAL,
        loop("F.cross_entropy(model(x)[:, :-1].mT, y[:, 1:])"),
        "the token after the next",
    ),
    "padding_in_loss": (CAUSAL + PADDED, loop(LOSS), "the padding token 0"),
    "padding_in_loss on the left": (
        CAUSAL + "data = pairs(padded.flip(2))",
        loop("F.nll_loss(model(x).log_softmax(2).mT, y, ignore_index=-1)"),
        "Set those labels to -1,",
    ),
    "no_causal_mask": (writer("m.layer(h)", LAYER), loop(LOSS), "`layer.self_attn` lets each position"),
    "no_causal_mask fused": (writer("fused(h, h)"), loop(LOSS), "mask(8)"),
    "no_causal_mask in bfloat16": (writer("fused(h, h)") + "model.bfloat16()", loop(LOSS), "mask(8)"),
    "no_causal_mask by hand": (writer("by_hand(h, h, 0)"), loop(LOSS), "`model` lets"),
    "no_causal_mask in small batches": (
        writer("by_hand(h, h, 0)") + TWO_ROWS,
        loop(LOSS),
        "later ones",
    ),
    "no_causal_mask facing the wrong way": (writer("by_hand(h, h, future.T)"), loop(LOSS), "later ones"),
    "no_causal_mask but one for padding": (
        writer("m.layer(h, src_key_padding_mask=x == 0)", LAYER) + PADDED,
        loop("F.cross_entropy(model(x).mT, y, ignore_index=0)"),
        "later ones",
    ),
    "no_causal_mask with the sequence first": (
        writer("m.layer(h)", "layer=nn.TransformerEncoderLayer(8, 2, 8)")
        + "data = [(x[:6].T, y[:6].T) for x, y in data]",
        loop(LOSS),
        "later ones",
    ),
    "no_causal_mask in a decoder": (
        writer("m.net(m.embed(x.flip(0)), h)", TRANSLATOR),
        loop(LOSS),
        "`net.decoder.layers.0.self_attn`",
    ),
}

HEALTHY = {
    "a causal layer": (CAUSAL, loop(LOSS)),
    "causal by a flag": (writer("fused(h, h, is_causal=True)"), loop(LOSS)),
    "causal by a mask in bfloat16": (
        writer("fused(h, h, attn_mask=future == 0)") + "model.bfloat16()",
        loop(LOSS),
    ),
    "causal by a large number": (writer("by_hand(h, h, future.clamp(min=-1e4))"), loop(LOSS)),
    "padding on the left": (LEFT_PADDED + "text[:, ::2, 0] = 0", loop(LOSS)),
    "padding on the left of a whole small batch": (LEFT_PADDED + TWO_ROWS + "text[0, :, 0] = 0", loop(LOSS)),
    "a translator": (writer("m.net(m.embed(x.flip(0)), h, tgt_mask=future)", TRANSLATOR), loop(LOSS)),
    "a recurrent decoder that attends to its source": (
        writer("by_hand(m.rnn(h)[0], m.layer(m.embed(x.flip(0))), 0)", f"{RECURRENT}, {LAYER}"),
        loop(LOSS),
    ),
    "a prefix without labels": (
        writer("m.layer(h, future.index_fill(1, torch.arange(3), 0))", LAYER),
        loop("F.cross_entropy(model(x).mT, y.index_fill(1, torch.arange(2), -100))"),
    ),
    "an autoencoder": (writer("m.layer(h)", LAYER) + PADDED, loop("F.cross_entropy(model(x).mT, x)")),
    "two tokens at once": (
        CAUSAL,
        loop(f"F.cross_entropy(model(x)[:, :-1].mT, y[:, 1:]) + {LOSS}"),
    ),
    "padding ignored": (CAUSAL + PADDED, loop("F.cross_entropy(model(x).mT, y, ignore_index=0)")),
    "padding masked afterwards": (
        CAUSAL + PADDED,
        loop("F.cross_entropy(model(x).mT, y, reduction='none')[y > 0].mean()"),
    ),
    "padding with no weight": (
        CAUSAL + PADDED,
        loop("F.cross_entropy(model(x).mT, y, torch.arange(12.0).sign())"),
    ),
    "the end of a text as padding": (
        CAUSAL + PADDED,
        loop("F.cross_entropy(model(x).mT, y.masked_fill(x == 0, -100))"),
    ),
    "packed texts": (CAUSAL + "text[:, :, ::3] = 0", loop(LOSS)),
    "a common token": (CAUSAL + "text[torch.rand(text.shape) < 0.5] = 0", loop(LOSS)),
}
