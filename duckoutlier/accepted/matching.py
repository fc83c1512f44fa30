"""Finds the suspect cells that the entries of a table of accepted cells refer to."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from duckoutlier.accepted import text_forms
from duckoutlier.core.columns import Column, normalize_name

Spellings: TypeAlias = tuple[str | None, ...]
"""The texts of one source cell: that of its value, and that in its file if it was converted."""
TextMatches: TypeAlias = Mapping[Spellings, Mapping[str | None, int]]
"""For each cell of a column, the cost of each accepted text that matches it."""
EntryTrie: TypeAlias = dict[str | None, Any]
"""Nested dictionaries with a level for the value and for each key. A leaf is an entry's index."""


class SuspectCell(NamedTuple):
    column: Column
    value: Spellings
    keys: Sequence[Spellings]


class AcceptedEntry(NamedTuple):
    """A row of the table of accepted cells, as text."""

    column_name: str | None
    value: str | None
    keys: Sequence[str | None]


def find_accepted_cells(
    cells: Sequence[SuspectCell], entries: Sequence[AcceptedEntry], key_columns: Sequence[Column]
) -> list[int]:
    """Return the sorted indices of the `cells` that `entries` accept.

    An entry accepts only its closest matches. So if the rows with the keys `7` and `007` have the
    same suspect value, an entry for `7` does not accept both.

    >>> price, code = Column("price", "DOUBLE"), Column("code", "VARCHAR")
    >>> cells = [SuspectCell(price, ("5.0",), [(key,)]) for key in ("7", "007", "008")]
    >>> entries = [AcceptedEntry("price", "5", [key]) for key in ("7", "8")]
    >>> find_accepted_cells(cells, entries, [code])
    [0, 2]
    """
    entries_by_name = defaultdict(list)
    for entry in entries:
        name = entry.column_name or ""
        for spelling in {name, text_forms.remove_formula_guard(name)}:
            entries_by_name[normalize_name(spelling)].append(entry)
    cells_by_column: dict[Column, dict[int, SuspectCell]] = defaultdict(dict)
    for index, cell in enumerate(cells):
        if normalize_name(cell.column.name) in entries_by_name:
            cells_by_column[cell.column][index] = cell
    if not cells_by_column:
        return []

    candidates = [cell for group in cells_by_column.values() for cell in group.values()]
    key_matches = [
        _match_texts(
            (cell.keys[index] for cell in candidates),
            (entry.keys[index] for entry in entries),
            column,
        )
        for index, column in enumerate(key_columns)
    ]
    accepted_indices: set[int] = set()
    for column, column_cells in cells_by_column.items():
        column_entries = entries_by_name[normalize_name(column.name)]
        value_matches = _match_texts(
            (cell.value for cell in column_cells.values()),
            (entry.value for entry in column_entries),
            column,
        )
        accepted_indices |= _find_closest_cells(
            column_cells, _build_trie(column_entries), [value_matches, *key_matches]
        )
    return sorted(accepted_indices)


def _match_texts(
    source_cells: Iterable[Spellings], accepted_texts: Iterable[str | None], column: Column
) -> TextMatches:
    """Match the distinct cells of one source `column` with the distinct accepted texts."""
    distinct_accepted = list(set(accepted_texts))
    accepted_forms = text_forms.list_accepted_forms(distinct_accepted, column.type)
    accepted_by_form: dict[Hashable, list[tuple[str | None, int]]] = defaultdict(list)
    for text, forms in zip(distinct_accepted, accepted_forms, strict=True):
        for form, cost in forms.items():
            accepted_by_form[form].append((text, cost))

    matches: dict[Spellings, dict[str | None, int]] = {cell: {} for cell in source_cells}
    source_texts = list({text for cell in matches for text in cell})
    forms_by_text = dict(zip(source_texts, text_forms.list_source_forms(source_texts), strict=True))
    for cell, costs in matches.items():
        for source_text in cell:
            for form, source_cost in forms_by_text[source_text].items():
                for text, accepted_cost in accepted_by_form.get(form, ()):
                    cost = source_cost + accepted_cost
                    costs[text] = min(cost, costs.get(text, cost))
    return matches


def _build_trie(entries: Sequence[AcceptedEntry]) -> EntryTrie:
    trie: EntryTrie = {}
    for index, entry in enumerate(entries):
        *path, last_key = entry.value, *entry.keys
        node = trie
        for text in path:
            node = node.setdefault(text, {})
        node[last_key] = index
    return trie


def _find_closest_cells(
    cells: Mapping[int, SuspectCell], trie: EntryTrie, matches: Sequence[TextMatches]
) -> set[int]:
    """Return the indices of the `cells` that match some entry at that entry's lowest cost.

    Args:
        matches: Those of the value, followed by those of each key.
    """
    costs_by_entry: dict[int, dict[int, int]] = defaultdict(dict)
    for cell_index, cell in cells.items():
        nodes: list[tuple[Any, int]] = [(trie, 0)]
        for spellings, text_matches in zip((cell.value, *cell.keys), matches, strict=True):
            nodes = [
                (node[text], total_cost + cost)
                for node, total_cost in nodes
                for text, cost in text_matches[spellings].items()
                if text in node
            ]
        for entry_index, total_cost in nodes:
            costs_by_entry[entry_index][cell_index] = total_cost

    closest_indices: set[int] = set()
    for costs in costs_by_entry.values():
        min_cost = min(costs.values())
        closest_indices.update(index for index, cost in costs.items() if cost == min_cost)
    return closest_indices
