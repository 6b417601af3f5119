"""Reading the tokens that were added to a cached rollout, such as a tool's result, and none of those before them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from selfcast.models.attention import Scoring, hidden_states
from selfcast.models.geometry import Geometry
from selfcast.sampling.cache import Cache, page_table, token_slots
from selfcast.sampling.graph_cache import GraphCache
from selfcast.sampling.scheduler import BatchRow

_PIECE = 128  # A row reads so many tokens in a pass.
_NUMBERS = {"cpu": 1 << 22, "cuda": 1 << 27}  # A layer holds so many scores, keys and values at once.
_TOKENS = 2048  # A pass reads at most so many.


class _Piece(NamedTuple):
    row: BatchRow
    start: int  # The piece begins at this one of the row's own tokens.
    tokens: Sequence[int]


def catch_up(model: PreTrainedModel, cache: Cache | GraphCache, shape: Geometry, rows: Sequence[BatchRow]) -> None:
    """Afterwards each row's pages have all that its draft counts as fed."""
    for offset in range(0, max(row.draft.fed - row.cached for row in rows), _PIECE):
        pieces = [
            _Piece(row, start, row.draft.tokens[start - 1 : min(start + _PIECE, row.draft.fed) - 1])
            for row in rows
            if (start := row.cached + offset) < row.draft.fed
        ]
        for batch in _batches(pieces, shape, _NUMBERS[model.device.type]):
            _read(model, cache, batch)


def _batches(pieces: Sequence[_Piece], shape: Geometry, numbers: int) -> Iterator[Sequence[_Piece]]:
    """Attention pads its rows to the longest piece, prefix and past."""
    width = max(len(piece.tokens) for piece in pieces)
    past = max(piece.row.prefix_length for piece in pieces) + max(piece.start for piece in pieces) + width
    per_row = past * (width * shape.heads + 2 * shape.key_heads * shape.head_size)
    size = max(1, min(numbers // per_row, _TOKENS // width))
    return (pieces[at : at + size] for at in range(0, len(pieces), size))


def _read(model: PreTrainedModel, cache: Cache | GraphCache, pieces: Sequence[_Piece]) -> None:
    device, rows = model.device, [piece.row for piece in pieces]
    sizes = [[piece.row.prefix_length, piece.start, len(piece.tokens)] for piece in pieces]
    prefixes, starts, counts = torch.tensor(sizes).T[..., None]
    ahead = torch.arange(int(counts.max()))
    is_real, places = ahead < counts, starts + ahead.minimum(counts - 1)
    # Unwritten memory may hold anything, so padding repeats a slot that is written.
    own = token_slots(page_table([row.pages for row in rows]), places[:, -1], int(places.max()) + 1).long()
    prefix_pages = page_table([row.prefix.pages or row.pages[:1] for row in rows])
    shared = token_slots(prefix_pages, (prefixes[:, 0] - 1).clamp(min=0), int(prefixes.max())).long()
    in_prefix, positions = torch.arange(shared.shape[1]), prefixes + places
    seen = torch.cat([in_prefix.where(in_prefix < prefixes, 1 << 30), prefixes + torch.arange(own.shape[1])], 1)
    distances = (positions[..., None] - seen[:, None]).to(device)[:, None, None]
    new, real = own.gather(1, places)[is_real].to(device), is_real.flatten().nonzero()[:, 0].to(device)
    own, shared = own.to(device), shared.to(device)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        cache.store_own(layer, new, key, value)
        past = torch.cat([cache.load_prefixes(layer, shared), cache.load_own(layer, own)], 2)
        keys, values = past.transpose(2, 3)  # Each is [row, key head, token, head size].
        padded = query.new_zeros(is_real.numel(), *query.shape[1:]).index_copy_(0, real, query * scoring.scale)
        queries = padded.view(*is_real.shape, key.shape[1], -1, key.shape[2]).permute(0, 2, 3, 1, 4)
        scores = (queries.flatten(2, 3) @ keys.mT).unflatten(2, queries.shape[2:4]).float()
        scores.masked_fill_((distances < 0) | (distances >= (scoring.window or 1 << 30)), -torch.inf)
        totals = scores.logsumexp(-1, keepdim=True)
        if scoring.sinks is not None:
            totals = totals.logaddexp(scoring.sinks.float().view(*queries.shape[1:3], 1, 1))
        output = (scores.sub_(totals).exp_().to(query.dtype).flatten(2, 3) @ values).view(queries.shape)
        return output.permute(0, 3, 1, 2, 4).reshape(padded.shape)[real]

    tokens = torch.tensor([token for piece in pieces for token in piece.tokens], device=device)
    hidden_states(model, tokens, positions[is_real].to(device), attend, None)
