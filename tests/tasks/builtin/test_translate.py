import gzip
import itertools
import json
import unicodedata

import pandas as pd
import pytest
import sacrebleu
import torch

from grukit import tasks
from grukit.errors import DataError
from grukit.tasks.builtin.translate import model as seq2seq
from grukit.tasks.builtin.translate import task as translate
from grukit.tasks.builtin.translate.model import END, PAD, START
from grukit.tasks.data.tables.sentence_pairs import read_pairs
from grukit.tasks.settings import PredictOptions, Settings

WORDS = {"one": "un", "two": "deux", "three": "trois", "four": "quatre", "zero": "zéro"}
NUMBERS = [(" ".join(words), " ".join(map(WORDS.get, words))) for words in itertools.product(WORDS, repeat=4)]
PAIRS = [("Go.", "Va !"), ('"Wait," he said.', "« Attends », dit-il."), ("Yes; no", "Oui ; non")]
PLAIN = "".join(f"{source}\t{target}\n" for source, target in PAIRS)


def write_pairs(path, pairs):
    path.write_text("".join(f"{source}\t{target}\n" for source, target in pairs), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("numbers")
    options = {"hidden": 32, "batch": 32, "epochs": 16, "learning_rate": 0.02, "dropout": 0}
    return tasks.train("translate", write_pairs(root / "numbers.tsv", NUMBERS), root / "run", **options)


def test_it_translates_sentences_that_it_never_saw(run):
    assert run.metrics["test"]["bleu"] > 90
    assert run.metrics["baseline"]["test"]["bleu"] == 0


def test_predict_gives_a_line_for_each_line(cli, run, tmp_path):
    assert cli("predict", run.path, "two  zero one four")[1] == "deux zéro un quatre\n"
    (tmp_path / "in.txt").write_text("one two three four\n\nfour one two two\n")
    assert run.predict(tmp_path / "in.txt", beam=1) == "un deux trois quatre\n\nquatre un deux deux\n"
    assert "no file or folder missing.txt" in cli("predict", run.path, "missing.txt")[2]


def test_bleu_is_sacrebleus_with_every_translation_of_a_source_as_a_reference(run, tmp_path):
    sources = [source for source, _ in NUMBERS[::31]]
    first = [target.replace("deux", "2") for _, target in NUMBERS[::31]]
    second = [target.replace("un", "1") for _, target in NUMBERS[::31]]
    file = write_pairs(tmp_path / "two.tsv", zip(sources * 2, first + second, strict=True))
    scores, lines = run.evaluate(file)["model"], run.predict("\n".join(sources)).splitlines()
    assert scores["bleu"] == pytest.approx(sacrebleu.corpus_bleu(lines, [first, second]).score)
    assert scores["bleu_one_reference"] == pytest.approx(sacrebleu.corpus_bleu(lines, [first]).score)
    assert scores["bleu_one_reference"] < scores["bleu"] < 100


@pytest.mark.parametrize(
    "text",
    ["今天天气很好。", "これはペンです。", "วันนี้อากาศดี", "ສະບາຍດີ", "ខ្ញុំស្រឡាញ់អ្នក", "我用Python写", "Va !", "oui", "好"],
)
def test_a_perfect_translation_scores_100_in_any_script_and_at_any_length(text):
    assert translate.bleu([text], [[text]]) == pytest.approx(100)
    assert translate.bleu([text], [[f"{text} and four more words", text]]) == pytest.approx(100)
    assert translate.bleu(["x"], [[text]]) == 0


def test_bleu_of_chinese_is_that_of_sacrebleus_chinese_tokenizer():
    references, found = (
        ["今天天气很好，我们去公园。", "我用Python写了3个程序！"],
        ["今天天气不错，我们去公园。", "我用Python写了程序！"],
    )
    expected = sacrebleu.corpus_bleu(found, [references], tokenize="zh").score
    assert translate.bleu(found, [[text] for text in references]) == pytest.approx(expected)
    assert 30 < expected < 90


def test_short_translations_of_long_references_are_scored_on_4_grams():
    assert translate.bleu(["a b c"], [["a b c d"]]) == 0


def test_decomposed_accents_are_the_same_text(tmp_path):
    pairs = [(target, source) for source, target in NUMBERS[::7]]
    decomposed = [[unicodedata.normalize("NFD", text) for text in pair] for pair in pairs]
    both = [
        translate.Translate(Settings("translate", write_pairs(tmp_path / f"{n}.tsv", p)))
        for n, p in enumerate((pairs, decomposed))
    ]
    assert both[0].prepare() == both[1].prepare()
    assert both[0].fitted == both[1].fitted

    both[0]._translate = lambda model, sources, beam: map(str, sources)
    lines = "".join(both[0].predict(None, PredictOptions("z\u00e9ro\nze\u0301ro"))).splitlines()
    assert lines[0] == lines[1]


def test_a_source_sentence_is_in_one_part_only(tmp_path, caplog):
    pairs = [(spelling, target) for source, target in NUMBERS[:50] for spelling in (source, f"{source.title()}!")]
    task = translate.Translate(Settings("translate", write_pairs(tmp_path / "a.tsv", pairs)))
    parts = [{pair.target for pair in part.pairs} for part in task.prepare()]
    assert [len(part) for part in parts] == [40, 5, 5]
    assert len(set.union(*parts)) == 50

    test = write_pairs(tmp_path / "test.tsv", [*NUMBERS[:10], ("ñ", "ß")])
    splits = translate.Translate(Settings("translate", tmp_path / "a.tsv", test=test)).prepare()
    assert not {pair.target for pair in splits.train.pairs} & {target for _, target in NUMBERS[:10]}
    assert "left out 10 source sentence(s)" in caplog.text
    assert seq2seq.UNKNOWN in splits.test.targets[-1]


def test_curly_quotes_that_training_never_saw_read_as_straight_ones(tmp_path):
    pairs = [(f"it's {source}", f"{target}\0") for source, target in NUMBERS[:20]]
    task = translate.Translate(Settings("translate", write_pairs(tmp_path / "a.tsv", pairs)))
    task.prepare()
    straight, curly = task.read(write_pairs(tmp_path / "b.tsv", [("it's one", "un"), ("it’s one", "un")])).sources
    assert straight == curly


def small_model(cell, attention):
    torch.manual_seed(0)
    settings = Settings("translate", "", cell=cell, hidden=32, layers=1, dropout=0.0, attention=attention)
    return seq2seq.EncoderDecoder(settings, 8, 6).eval().requires_grad_(False)


@pytest.mark.parametrize(("cell", "attention"), [("gru", True), ("gru", False), ("lstm", True), ("caru", True)])
def test_a_wide_beam_over_a_padded_batch_agrees_with_trying_every_sentence(cell, attention):
    model = small_model(cell, attention)
    model.bias[END] = -30  # so that longer is better, and no sentence is closed before its limit

    def mean_log_probability(source, target):
        features, _ = model.decode(torch.tensor([[START, *target]]), model.encode(torch.tensor([source])))
        return model.logits(features)[0].log_softmax(1)[range(len(target) + 1), [*target, END]].mean()

    sources, limits = [[4, 7, 5, END], [6, END], [7, 7, END]], [2, 4, 3]
    padded = torch.tensor([source + [PAD] * (4 - len(source)) for source in sources])
    found = seq2seq.beam_search(model, padded, 32, torch.tensor(limits))
    for source, limit, tokens in zip(sources, limits, found, strict=True):
        every = [list(target) for size in range(limit + 1) for target in itertools.product((4, 5), repeat=size)]
        assert tokens == max(every, key=lambda target: mean_log_probability(source, target))


def test_the_loss_in_blocks_has_the_value_and_gradients_of_cross_entropy():
    model = small_model("gru", True).double().requires_grad_()
    features = torch.randn(2 * seq2seq.LOSS_BLOCK + 3, 32, dtype=torch.float64, requires_grad=True)
    targets, inputs = torch.randint(6, (len(features),)), (features, model.target_embedding.weight, model.bias)
    ours = model.summed_loss(features, targets)
    theirs = torch.nn.functional.cross_entropy(model.logits(features), targets, reduction="sum")
    torch.testing.assert_close(*((loss, torch.autograd.grad(0.3 * loss, inputs)) for loss in (ours, theirs)))


def test_attention_can_be_turned_off(cli, tmp_path):
    data = write_pairs(tmp_path / "a.tsv", NUMBERS[:20])
    assert cli("train", "translate", data, "--out", tmp_path, "--hidden=32", "--epochs=1", "--no-attention")[0] == 0
    assert tasks.Run(tmp_path).model.query is None


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        (PLAIN, ()),
        ("\ufeffEnglish\tFrench\r\n\r\n" + PLAIN.replace("\n", "\r\n"), ()),
        ("en\tfr\tnotes\n" + PLAIN + "en\tfr\tnotes\n", ()),
        ("text\ttext\n" + PLAIN, ()),
        ("My phrases\n\n" + PLAIN, ()),
        ("Anglais\tFrançais\n" + PLAIN, ("anglais",)),
        (PLAIN.replace("\n", "\tCC-BY 2.0\n"), ("1", "2")),
        ('target;source\nVa !;Go.\n« Attends », dit-il.;"""Wait,"" he said."\n"Oui ; non";"Yes; no"\n', ()),
    ],
)
def test_files_as_people_save_them_give_the_same_pairs(content, columns, tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(content.encode()))
    assert read_pairs(tmp_path / "a.gz", *columns)[0] == PAIRS


def test_a_later_table_may_have_its_languages_in_the_other_order(tmp_path):
    data = write_pairs(tmp_path / "a.tsv", [("English", "French"), *NUMBERS[:20]])
    turned = write_pairs(tmp_path / "b.tsv", [("french", "english"), *(pair[::-1] for pair in NUMBERS[20:30])])
    task = translate.Translate(Settings("translate", data, test=turned))
    assert task.prepare().test.pairs == task.read(turned).pairs == NUMBERS[20:30]


def test_a_run_that_does_not_record_its_columns_resumes(tmp_path):
    data = write_pairs(tmp_path / "a.tsv", NUMBERS[:20])
    record = tasks.train("translate", data, tmp_path / "run", cell="GRU", hidden=32, epochs=1).path / "settings.json"
    stored = json.loads(record.read_text())
    del stored["fitted"]["columns"]
    record.write_text(json.dumps(stored))
    assert tasks.train("translate", data, tmp_path / "run", cell="gru", resume=True, epochs=2).metrics["epochs"] == 2


def test_a_line_without_a_translation_is_reported(tmp_path, caplog):
    (tmp_path / "a.tsv").write_text(PLAIN + "Alone\n", encoding="utf-8")
    assert read_pairs(tmp_path / "a.tsv")[0] == PAIRS
    assert "with an empty side (line 4)" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("one\ntwo\n", "has one column"),
        (PLAIN + "a\tb\tc\n", r"line 4: 3 cell\(s\)"),
        (PLAIN.replace("\n", "\tCC-BY 2.0\n"), "--input"),
        (PLAIN + "a" * 2001 + "\tb\n", "line 4: 2,001 characters"),
    ],
    ids=lambda value: value[-15:],
)
def test_a_bad_file_is_refused_with_the_cause(content, message, tmp_path):
    (tmp_path / "a.tsv").write_text(content, encoding="utf-8")
    with pytest.raises(DataError, match=message):
        read_pairs(tmp_path / "a.tsv")


def test_the_pairs_of_an_id_stay_in_one_part_and_shared_sentences_leave_training():
    rows = [(book, f"line {line} of {book}", f"ligne {line} de {book}") for book in range(10) for line in range(4)]
    frame = pd.DataFrame(rows + [(book, "the end", "fin") for book in range(10)], columns=["book", "en", "fr"])
    run = tasks.train("translate", frame, id="book", hidden=8, epochs=1)
    train, valid, test = ({pair.source.split()[-1] for pair in part.pairs} for part in run.task.prepare())
    assert (len(train), len(valid), len(test)) == (8, 2, 2)
    assert valid & test == {"end"}
    assert not train & (valid | test)
    assert run.predict(frame[:2]) == run.predict(frame["en"][:2])


def test_sentences_with_a_comma_on_every_line_are_no_pairs(tmp_path):
    (tmp_path / "a.txt").write_text("Well, it rains.\nYes, I know!\nIf you can, come.\n")
    with pytest.raises(DataError, match="--input 1 --label 2"):
        read_pairs(tmp_path / "a.txt")
    assert len(read_pairs(tmp_path / "a.txt", "1", "2")[0]) == 3
