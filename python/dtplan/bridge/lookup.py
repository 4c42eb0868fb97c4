"""Gathers from a table and scatters to one, when a rank may hold only some of its rows."""

import math
from collections.abc import Sequence

import torch

from dtplan.bridge import reductions
from dtplan.bridge.layout import Layout, indices_of
from dtplan.bridge.ranks import Ranks

_INDEXED = -1
_COMBINERS = {"max": "amax", "min": "amin", "product": "prod"}


class Lookup:
    """Sees a shard of the table as rows, so that an embedding is one index_select or index_add_.

    Each dim of the table is indexed, or runs along a dim of the "space": the gathered or scattered values.
    """

    def __init__(
        self, addressing: list[int], table: Layout, space: Layout, indices: Sequence[Layout], ranks: Ranks
    ) -> None:
        self._device = ranks.device
        self._table = table.local_shape(ranks.place)
        self._space = space.local_shape(ranks.place)
        lead, outer = len(addressing), len(self._space)
        while (
            lead > 0
            and outer > 0
            and (addressing[lead - 1], self._table[lead - 1]) == (outer - 1, self._space[outer - 1])
            and all(index.shape[outer - 1] == 1 for index in indices)
        ):
            lead, outer = lead - 1, outer - 1
        self._addressing, self._outer = addressing[:lead], self._space[:outer]
        self._rows, self._width = math.prod(self._table[:lead]), math.prod(self._table[lead:])
        # By indexed dim: where each global index is in the shard, or -1. Indexing it checks the range too.
        self._positions: dict[int, torch.Tensor] = {}
        for dim in (dim for dim, along in enumerate(addressing) if along == _INDEXED):
            self._positions[dim] = torch.full([table.shape[dim]], -1, device=self._device)
            held = indices_of(table.runs(dim, ranks.place), self._device)
            self._positions[dim][held] = torch.arange(len(held), device=self._device)
        self._is_split = any(self._table[dim] < table.shape[dim] for dim in self._positions)

    def _row_numbers(self, indices: Sequence[torch.Tensor]) -> torch.Tensor:
        """Flat. A row that another rank holds has the number after the last."""
        outer = len(self._outer)
        rows = torch.zeros(self._outer, dtype=torch.int64, device=self._device)
        is_elsewhere = torch.zeros((), dtype=torch.bool, device=self._device)
        given = iter(indices)
        for dim, along in enumerate(self._addressing):
            if along == _INDEXED:
                index = next(given)
                position = self._positions[dim][index.reshape(index.shape[:outer])]
                is_elsewhere = is_elsewhere | (position < 0)
            else:
                position = torch.arange(self._space[along], device=self._device)
                position = position.view(-1, *[1] * (outer - along - 1))
            rows = torch.add(position, rows, alpha=self._table[dim])
        return rows.masked_fill_(is_elsewhere, self._rows).view(-1)

    def gather(self, table: torch.Tensor, *indices: torch.Tensor) -> torch.Tensor:
        if self._rows == 0:
            return table.new_zeros(self._space)
        rows = self._row_numbers(indices)
        found = table.reshape(self._rows, self._width).index_select(0, rows.clamp(max=self._rows - 1))
        if self._is_split:
            found.masked_fill_((rows == self._rows).unsqueeze(1), 0)
        return found.view(self._space)

    def scatter(self, combine: str | None, updates: torch.Tensor, *operands: torch.Tensor) -> torch.Tensor:
        """Without `combine`, the last operand is the table to overwrite."""
        rows = self._row_numbers(operands)
        updates = updates.reshape(len(rows), self._width)
        table = updates.new_full(
            (self._rows + 1, self._width), reductions.identity(combine or "", updates.dtype)
        )
        if combine is None:
            table[:-1] = operands[-1].reshape(self._rows, self._width)
            table.index_copy_(0, rows, updates)
        elif combine == "sum":
            table.index_add_(0, rows, updates)
        else:
            table.scatter_reduce_(0, rows.unsqueeze(1).expand_as(updates), updates, _COMBINERS[combine])
        return table[:-1].view(self._table)
