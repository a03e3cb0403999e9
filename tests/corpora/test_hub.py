"""A Hub id must give the same results as local files. The mock repositories have the real column layouts."""

import json

import pytest
from datasets import ClassLabel, Dataset, Features, List, Value
from torch.testing import assert_close

from hf_syntax.corpora.dependency.treebank import read_treebank
from tests.support.causal_lm import TEXTS
from tests.support.commands import load_saved_weights
from tests.support.downstream import write_glue, write_json_lines
from tests.support.hub import get_hub_environment, serve_mock_hub
from tests.support.hub_datasets import build_repository
from tests.support.processes import run_python
from tests.support.tiny import SAMPLE

pytestmark = pytest.mark.slow

UD, WIKITEXT = "universal-dependencies/universal_dependencies", "Salesforce/wikitext"
PARAGRAPHS = {
    split: ["", " = Harbours = \n", "", *(f" {text} It is 3 @.@ 5 km @-@ long . \n" for text in texts)]
    for split, texts in (("train", TEXTS[:9]), ("validation", TEXTS[9:15]), ("test", TEXTS[15:20]))
}
PAIRS = {
    name: [
        {"sentence_good": good, "sentence_bad": bad, "field": "syntax", "linguistics_term": term, "UID": name}
        | dict.fromkeys(("simple_LM_method", "one_prefix_method", "two_prefix_method"), True)
        | {"lexically_identical": False, "pair_id": number}
        for number, (good, bad) in enumerate(zip(TEXTS[start : start + 7], TEXTS[50:], strict=False))
    ]
    for name, term, start in (
        ("adjunct_island", "island_effects", 0),
        ("animate_subject_trans", "s-selection", 7),
    )
}


def build_treebank_dataset(split, *, has_int_heads):
    """Build either UD revision: string tags with integer heads, or `ClassLabel` tags with string heads."""
    sentences = read_treebank(SAMPLE, split)
    tags = ClassLabel(names=sorted({tag for sentence in sentences for tag in sentence.upos}))
    rows = [
        {"sent_id": str(number), "text": sentence.text, "tokens": sentence.words, "deprel": sentence.deprels}
        | dict.fromkeys(("lemmas", "xpos", "feats", "deps", "misc"), [None] * len(sentence.words))
        | {"upos": sentence.upos if has_int_heads else tags.str2int(sentence.upos)}
        | {"head": sentence.heads if has_int_heads else list(map(str, sentence.heads))}
        for number, sentence in enumerate(sentences)
    ]
    revision_features = {"head": List(Value("int32"))} if has_int_heads else {"upos": List(tags)}
    string_features = {
        name: Value("string") if name in ("sent_id", "text") else List(Value("string")) for name in rows[0]
    }
    return Dataset.from_list(rows, Features(string_features | revision_features))


def build_rte_dataset(file):
    cells = (line.split("\t") for line in file.read_text().splitlines()[1:])
    rows = [
        {"sentence1": first_text, "sentence2": second_text, "label": label, "idx": int(index)}
        for index, first_text, second_text, label in cells
    ]
    features = dict.fromkeys(("sentence1", "sentence2"), Value("string"))
    features |= {"label": ClassLabel(names=["entailment", "not_entailment"]), "idx": Value("int32")}
    return Dataset.from_list(rows, Features(features))


@pytest.fixture
def run_with_mock_hub(tmp_path):
    """Run CLI commands in a subprocess against a mock Hub, whose data is also written to `tmp_path`."""
    rte_directory = write_glue(tmp_path / "glue") / "RTE"
    unlabeled_rows = build_rte_dataset(rte_directory / "dev.tsv").map(lambda _: {"label": -1})
    (tmp_path / "wiki").mkdir()
    for split, lines in PARAGRAPHS.items():
        (tmp_path / "wiki" / f"wiki.{split}.raw").write_text("".join(line or " \n" for line in lines))
    write_json_lines(tmp_path / "pairs.jsonl", (pair for pairs in PAIRS.values() for pair in pairs))
    repositories = {
        UD: {
            config: {
                split: build_treebank_dataset(split, has_int_heads=config == "en_ewt")
                for split in ("train", "dev")
            }
            for config in ("en_ewt", "en_older")
        },
        WIKITEXT: {
            "wikitext-2-raw-v1": {
                split: Dataset.from_dict({"text": text}) for split, text in PARAGRAPHS.items()
            }
        },
        "nyu-mll/glue": {
            "rte": {
                "train": build_rte_dataset(rte_directory / "train.tsv"),
                "validation": build_rte_dataset(rte_directory / "dev.tsv"),
                "test": unlabeled_rows,
            }
        },
        "nyu-mll/blimp": {name: {"train": Dataset.from_list(pairs)} for name, pairs in PAIRS.items()},
    }

    def run_commands(commands):
        serialized_commands = json.dumps([list(map(str, command)) for command in commands])
        environment = get_hub_environment(hub, tmp_path)
        return json.loads(
            run_python("-m", "tests.support.hub_datasets", input=serialized_commands, **environment).stdout
        )

    with serve_mock_hub() as hub:
        hub.repos |= {name: build_repository(configs) for name, configs in repositories.items()}
        yield run_commands


def test_hub_id_matches_local_files(
    run_with_mock_hub, run_cli, trained_encoder_directory, tiny_gpt2_directory, tmp_path
):
    wikitext_id, wiki_directory = f"{WIKITEXT}:wikitext-2-raw-v1", tmp_path / "wiki"
    fine_tuning_flags = ("--task", "rte", "--epochs", 2, "--learning_rate", 1e-2, "--json")
    training_command = (
        "train-encoder",
        "--model",
        trained_encoder_directory,
        "--max_steps",
        2,
        "--use_cpu",
        "--task",
        "ud",
    )
    cases = [  # Each case is a command, a Hub id, and the local source with the same data.
        (("labels", "--split", "dev"), f"{UD}:en_older", SAMPLE),
        (
            ("evaluate", "attachment", "--model", trained_encoder_directory, "--split", "dev", "--data"),
            f"{UD}:en_ewt",
            SAMPLE,
        ),
        (("evaluate", "mlm", "--model", trained_encoder_directory, "--data"), wikitext_id, wiki_directory),
        (
            ("evaluate", "mlm", "--model", trained_encoder_directory, "--split", "dev", "--data"),
            wikitext_id,
            wiki_directory,
        ),
        (("evaluate", "perplexity", "--model", tiny_gpt2_directory, "--data"), wikitext_id, wiki_directory),
        (
            ("evaluate", "glue", "--model", trained_encoder_directory, *fine_tuning_flags, "--data"),
            "nyu-mll/glue",
            tmp_path / "glue",
        ),
        (
            ("evaluate", "blimp", "--model", tiny_gpt2_directory, "--data"),
            "nyu-mll/blimp",
            tmp_path / "pairs.jsonl",
        ),
    ]
    data_flags = ("--train", f"{UD}:en_ewt", "--eval", f"{UD}:en_ewt", "--replay", wikitext_id)
    *results, (status, scores) = run_with_mock_hub(
        [
            *((*command, hub_id) for command, hub_id, _ in cases),
            (*training_command, *data_flags, "--output_dir", tmp_path / "hub"),
        ]
    )
    assert results == [[0, run_cli(*command, files)] for command, _, files in cases]

    data_flags = ("--train", SAMPLE, "--eval", SAMPLE, "--replay", wiki_directory)
    assert (status, scores) == (
        0,
        run_cli(*training_command, *data_flags, "--output_dir", tmp_path / "files"),
    )
    assert_close(load_saved_weights(tmp_path / "hub"), load_saved_weights(tmp_path / "files"))


def test_hub_id_invalid_source_reports_one_line_error(
    run_with_mock_hub, trained_encoder_directory, tiny_gpt2_directory
):
    expected_messages = {
        ("labels", "nobody/nothing"): "nobody/nothing: neither a file nor a Hub data set",
        ("labels", UD): "en_ewt",
        ("labels", f"{UD}:xx_none"): "en_ewt",
        ("labels", f"{UD}:en_ewt", "--split", "test"): "no split 'test'; found ['dev', 'train']",
        ("labels", WIKITEXT): "no column 'tokens'",
        (
            "evaluate",
            "mlm",
            "--model",
            trained_encoder_directory,
            "--data",
            "nyu-mll/glue:rte",
        ): "no column 'text'",
        ("evaluate", "blimp", "--model", tiny_gpt2_directory, "--data", WIKITEXT): "sentence_good",
        (
            "evaluate",
            "glue",
            "--model",
            trained_encoder_directory,
            "--task",
            "rte",
            "--split",
            "test",
        ): "the label '-1'",
        ("parse", "--model", "nobody/nothing", SAMPLE): "nobody/nothing: not a model that loads",
    }
    for (status, message), expected in zip(
        run_with_mock_hub(expected_messages), expected_messages.values(), strict=True
    ):
        assert status == 1 and expected in message.splitlines()[-1] and "Traceback" not in message
