"""Tiny stand-ins for the datasets and pretrained models that the manual refers to."""

import gzip
import json
import re
import shutil

from hf_syntax.corpora.constituency.treebank import read_trees

from .causal_lm import BYTE_TOKENIZER, TEXTS, make_tiny_causal_lm, write_suite
from .downstream import STOP_WORDS, make_abstracts, write_glue, write_json_lines
from .tiny import ROOT, SAMPLE, TREES


def write_stand_ins(directory, bert_directory):
    """Write all stand-ins. A relative path that equals a Hub id takes precedence over the Hub."""
    _write_models(directory, bert_directory)
    _copy_repository_files(directory)
    _write_datasets(directory)


def _write_models(directory, bert_directory):
    for name in (
        "google-bert/bert-base-cased",
        "google-bert/bert-base-multilingual-cased",
        "google/bert_uncased_L-2_H-128_A-2",
        "answerdotai/ModernBERT-base",
    ):
        shutil.copytree(bert_directory, directory / name)
    for name in ("distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"):
        for component in (
            make_tiny_causal_lm(hidden_size=24, num_attention_heads=12, n_layer=1),
            BYTE_TOKENIZER,
        ):
            component.save_pretrained(directory / name)


def _copy_repository_files(directory):
    for source in (SAMPLE, TREES, ROOT / "trainers", ROOT / "scripts"):
        shutil.copytree(source, directory / source.relative_to(ROOT))
    for recipe in directory.glob("trainers/sweeps/*.yaml"):  # A sweep has no --max_steps flag.
        recipe.write_text(re.sub(r"(max|save)_steps: \d+", r"\1_steps: 2", recipe.read_text()))


def _write_datasets(directory):
    text = "\n".join(TEXTS[40:50]) + "\n"
    reviews = "title,body,stars\n" + "Fine,The best,5\nDull,A bore,1\n" * 4
    files = dict.fromkeys(
        ("news.txt", "text.txt", "papers.txt", "my-text/a.txt", "amalgum/a.txt", "wiki.valid.raw"), text
    )
    files |= {"new.txt": "\n".join(TEXTS[:40]), "reviews.csv": reviews}
    files["held-out.csv"] = "title,body,stars\nGood,The finest,5\nSlow,A drag,1\n"
    files["stimuli.csv"] = "document,sentence\n1,Dogs bark.\n1,They do.\n"
    files["blimp/data/pairs.jsonl"] = json.dumps(
        {"sentence_good": "Dogs bark.", "sentence_bad": "Dogs barks."}
    )
    for split, source_split in (("train", "train"), ("dev", "dev"), ("test", "dev")):
        for name in ("en_ewt", "UD_English-EWT/en_ewt", "de_gsd"):
            files[f"{name}-ud-{split}.conllu"] = (SAMPLE / f"sample-{source_split}.conllu").read_text("utf-8")
        trees = (
            min((TREES / source_split).iterdir())
            .read_text("utf-8")
            .splitlines()[: 25 if split == "train" else 2]
        )
        files |= {f"{name}/{split}/a.ptb": "\n".join(trees) for name in ("gum", "ptb", "craft", "open-trees")}
    files["clams-de/agreement.txt"] = "True\tder Hund bellt\nFalse\tder Hund bellen\n"
    for split in ("train", "dev"):
        files[f"UD_German-GSD/de_gsd-ud-{split}.conllu"] = files[f"de_gsd-ud-{split}.conllu"]
    for name, content in (files | _make_kp20k_files() | _make_reading_time_files()).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content, encoding="utf-8")
    (directory / "wiki.valid.raw.gz").write_bytes(gzip.compress(text.encode()))

    for name in ("abstracts", "suites"):
        (directory / name).mkdir()
    for name in ("abstracts.jsonl", "abstracts/all.jsonl"):
        write_json_lines(directory / name, make_abstracts(20, seed=0))
    write_suite(
        directory / "suites" / "a.json", ["(1;%a%) < (1;%b%)"], {"a": ["Dogs bark"], "b": ["Dogs barks"]}
    )
    glue_directory = write_glue(directory / "glue")
    (glue_directory / "SST-2").mkdir()
    for split, rows in {"train": "a bore\t0\nthe best\t1\n", "dev": "a drag\t0\nthe finest\t1\n"}.items():
        (glue_directory / "SST-2" / f"{split}.tsv").write_text("sentence\tlabel\n" + rows * 4)
    shutil.copytree(glue_directory, directory / "nyu-mll" / "glue")


def _make_reading_time_files():
    """Return files in the layouts of Natural Stories and of the SAP benchmark."""
    tree_file = min((TREES / "train").iterdir())
    words = [word for tree in read_trees(tree_file)[:10] for word in tree.text.split()]
    rows = sorted(f"{word}\t{zone}\t1\t{300 + 7 * zone % 50}" for zone, word in enumerate(words, 1))
    return {
        "processed_wordinfo.tsv": "\n".join(["word\tzone\titem\tmeanItemRT", *rows]),
        "all-parses.txt.penn": tree_file.read_text("utf-8"),
        "items_ClassicGP.pivot.csv": ",item,condition,ambiguity,Sentence,disambPosition_0idx\n"
        "0,1,NPS_AMB,ambiguous,She saw it left.,3\n1,1,NPS_UAMB,unambiguous,She saw that it left.,4\n",
        "regions.csv": "item,condition,region,text\n1,a,subject,Dogs\n1,a,verb,bark.\n",
    }


def _make_kp20k_files():
    document = json.dumps({"_id_": 1, "sents": ["Every laser diode glows ."]})
    files = {
        "devdata.tagging.docs.jsonl": document,
        "devdata.tagging.human_0.json": json.dumps({"1": [[6, 17, "laser diode"]]}),
        "devdata.test.jsonl": document,
        "stem.doc2references.json": json.dumps({"1": ["laser diod"]}),
        "stopwords.txt": "\n".join(STOP_WORDS),
    }
    return {f"kp20k-small/{name}": text for name, text in files.items()}
