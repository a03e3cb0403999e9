from hf_syntax.utils.trie import ROOT, Trie


def test_trie_common_prefix_is_stored_once():
    trie = Trie(["abc", "abd", "b", "ab"])
    assert trie.items == ["a", "b", "c", "d", "b"]
    assert trie.parents == [ROOT, 0, 1, 1, ROOT]
    assert trie.paths == [[0, 1, 2], [0, 1, 3], [4], [0, 1]]
