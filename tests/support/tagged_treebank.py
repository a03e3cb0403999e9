"""A model-labelled German treebank of four sentences, with lemmas, features and multiword tokens."""

# Each token is `form/lemma/upos/feats/head/deprel`, or `form=` for a multiword token of the next two words.
_SENTENCES = (
    "Die/der/DET/Number=Plur/2/det Hunde/Hund/NOUN/Number=Plur/3/nsubj gingen/gehen/VERB/Tense=Past/0/root"
    " zum= zu/zu/ADP/_/6/case dem/der/DET/Case=Dat/6/det Haus/Haus/NOUN/Case=Dat/3/obl ./././_/3/punct",
    "Im= In/in/ADP/_/3/case dem/der/DET/Case=Dat/3/det Garten/Garten/NOUN/Case=Dat/4/obl"
    " bellt/bellen/VERB/Tense=Pres/0/root er/er/PRON/Gender[psor]=Masc|Number=Sing/4/nsubj ./././_/4/punct",
    "Er/er/PRON/Number=Sing/3/nsubj hat/haben/AUX/Tense=Pres/3/aux gebellt/bellen/VERB/_/0/root"
    " ./././_/3/punct",
    "Häuser/Haus/NOUN/Number=Plur/2/nsubj stehen/_/VERB/Tense=Pres/0/root ./././_/2/punct",
)


def _format_sentence(number, sentence):
    items, lines, forms = sentence.split(), [], []
    word_id = covered_id = 0
    for index, item in enumerate(items):
        if item.endswith("="):
            lines.append(f"{word_id + 1}-{(covered_id := word_id + 2)}\t{item[:-1]}" + "\t_" * 8)
            forms.append(item[:-1])
            continue
        word_id += 1
        form, lemma, upos, feats, head, deprel = item.split("/")
        misc = "SpaceAfter=No" if index == len(items) - 2 else "_"
        upos = "PUNCT" if upos == "." else upos
        lines.append("\t".join([str(word_id), form, lemma, upos, "_", feats, head, deprel, "_", misc]))
        forms += [form] * (word_id > covered_id)
    return "\n".join([f"# sent_id = {number}", f"# text = {' '.join(forms[:-1])}.", *lines, "\n"])


TAGGED_TREEBANK = "".join(_format_sentence(*entry) for entry in enumerate(_SENTENCES, 1))
