"""A transformer's block spelt out in Caffe2's operators, as a ported program has it."""

from netbuilder import brew


def add_attention(model, x, name, units, heads):
    net = model.net
    mixed = brew.fc(model, x, f"{name}_qkv", units, 3 * units, axis=2)
    split, _ = net.Reshape(mixed, 2, shape=[0, 0, 3 * heads, units // heads])
    queries, keys, values = net.Split(net.Transpose(split, axes=[0, 2, 1, 3]), 3, axis=1)
    scores = net.Scale(net.BatchMatMul([queries, keys], trans_b=True), scale=(units // heads) ** -0.5)
    weights = net.Softmax(net.SequenceMask(scores, mode="upper", batch=1, axis=3), f"{name}_weights", axis=3)
    joined, _ = net.Reshape(net.Transpose(net.BatchMatMul([weights, values]), axes=[0, 2, 1, 3]), 2, shape=[0, 0, -1])
    return brew.fc(model, joined, f"{name}_out", units, units, axis=2)


def add_block(model, x, name, units, heads):
    """Attention, then a perceptron. Each normalizes its input, and adds its output to it."""
    normalized, _, _ = brew.layer_norm(model, x, f"{name}_norm1", units, axis=2)
    x = model.net.Add([x, add_attention(model, normalized, name, units, heads)])
    normalized, _, _ = brew.layer_norm(model, x, f"{name}_norm2", units, axis=2)
    hidden = model.net.Gelu(brew.fc(model, normalized, f"{name}_up", units, 4 * units, axis=2))
    return model.net.Add([x, brew.fc(model, hidden, f"{name}_down", 4 * units, units, axis=2)], name)
