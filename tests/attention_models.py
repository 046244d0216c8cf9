"""Ways in which models copy the heads of K and V, which are batch, heads, tokens, values."""


def expanded(x, count, dim=1):
    sizes = [*x.shape[: dim + 1], count, *x.shape[dim + 1 :]]
    return x.unsqueeze(dim + 1).expand(sizes).flatten(dim, dim + 1)


#: Each head `count` times in a row, as grouped queries read them.
REPEATS = {
    "expand": expanded,
    "interleave": lambda x, count: x.repeat_interleave(count, 1),
    "tokens first": lambda x, count: expanded(x.transpose(1, 2), count, 2).transpose(1, 2),
    "made contiguous": lambda x, n: expanded(x.transpose(1, 2), n, 2).transpose(1, 2).contiguous(),
}
OTHER_COPIES = {
    "tiled": lambda x, count: x.repeat(1, count, 1, 1),
    "in front of the heads": lambda x, n: x[:, None].expand(-1, n, -1, -1, -1).flatten(1, 2),
    "tokens as heads": lambda x, count: expanded(x, count, 2).view(len(x), -1, *x.shape[2:]),
}
