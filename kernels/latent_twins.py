"""The twins of latent attention's kernels. A token's cache row is [compressed, rotated key]."""

import torch
from torch import Tensor

from lorafleet.kernels import layout, twins
from lorafleet.kernels.layout import Pool, Rows


def latent_store(
    q: Tensor,
    kv: Tensor,
    compressed: Tensor,
    rotations: Tensor,
    cache: Tensor,
    rows: Rows,
    interleaved: bool,
) -> Tensor:
    """Returns the end of each head of q, rotated; caches `compressed` and the end of kv, rotated"""
    cos, sin = rotations[:, :, None].unbind(1)

    def rotate(x: Tensor) -> Tensor:
        x = x[..., -2 * cos.shape[-1] :]
        low, high = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(q.dtype)

    places = twins.places(rows.pages, rows.lanes, rows.positions)
    cache[places] = twins.cast(torch.cat([compressed, rotate(kv[:, None])[:, 0]], 1), cache.dtype)
    return rotate(q)


def absorbed_lora(
    x: Tensor, out: Tensor, rows: Rows, pool: Pool, site: int, span: int, keys: bool
) -> None:
    """out[t, h] += x[t, h] · B_key[h]ᵀ · A for keys, or x[t, h] · Aᵀ · B_value[h] for values

    B has `span` columns for each head: first its key's, then its value's.
    """
    heads, inputs, outputs = *x.shape[1:], out.shape[2]
    for run, (entry,) in twins.runs(rows, pool, site, 1):
        if rank := entry[layout.RANK]:
            a = twins.part(pool.values, entry[layout.A], rank, outputs if keys else inputs).float()
            b = (
                twins.part(pool.values, entry[layout.B], rank, heads * span)
                .float()
                .view(rank, heads, span)
            )
            if keys:
                out[run] += torch.einsum("thk,rhk->thr", x[run].float(), b[..., :inputs]) @ a
            else:
                out[run] += torch.einsum("thr,rhv->thv", x[run].float() @ a.T, b[..., -outputs:])


def attend_latent(q: Tensor, q_rotated: Tensor, cache: Tensor, rows: Rows, scale: float) -> Tensor:
    """Attention in which all heads have the cache row as key, and its compressed part as value"""
    both = cache[None, :, None].expand(2, -1, -1, -1)
    out = twins.attend(torch.cat([q, q_rotated], 2), both, rows, 0, scale)
    return out.view(*q.shape[:2], -1)[..., : q.shape[2]].contiguous()
