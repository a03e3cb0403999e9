import pytest

from hf_syntax.corpora.languages import infer_treebank_language


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["train.conllu"], None),
        (["en_ewt-ud-train.conllu"], "en"),
        (["de_gsd-ud-train.conllu", "de_hdt-ud-train.conllu"], "de"),
        (["deu_gsd-ud-train.conllu"], "de"),
        (["got_proiel-ud-train.conllu"], "xx"),
        (["de_gsd-ud-train.conllu", "en_ewt-ud-train.conllu"], "xx"),
    ],
)
def test_infer_treebank_language_file_names_determine_code(tmp_path, names, expected):
    for name in names:
        (tmp_path / name).touch()
    assert infer_treebank_language(str(tmp_path)) == expected
