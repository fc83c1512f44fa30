"""Edit distances and formats of single texts."""

import pytest

from duckoutlier.texts.edits import find_similar_pairs
from duckoutlier.texts.formats import mask_texts


@pytest.mark.parametrize(
    ("text", "distance"),
    [("Bostn", 1), ("Bosston", 1), ("Botson", 1), ("Bastan", 2), ("BOSTON", 0), (" Boston ", 0)],
)
def test_distance_counts_edits_but_not_case_or_spaces(text, distance):
    pairs = find_similar_pairs([text], ["Denver", "Boston"])
    assert (pairs.target_indices.tolist(), pairs.distances.tolist()) == ([1], [distance])


@pytest.mark.parametrize(("text", "target"), [("Austin", "Boston"), ("Y", "N"), ("", "a")])
def test_texts_with_little_in_common_are_not_similar(text, target):
    assert len(find_similar_pairs([text], [target]).distances) == 0


def test_masks_handle_any_script_and_the_separator():
    assert mask_texts(["Émile 7", "東京-1", "a\0B", ""]) == ["Aaaaa 9", "aa-9", "a\0A", ""]
