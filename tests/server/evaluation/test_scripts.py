import random
import unicodedata
from collections import Counter

import jiwer
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from sparkloom_server.evaluation.texts import (
    TranscriptMetrics,
    answer_tally,
    text_metrics,
    text_tally,
    transcript_tally,
)

ROUGE = ["rouge1", "rouge2", "rougeL"]
WITH_SPACES = {
    "russian": "сегодня очень хорошая погода в нашем городе",
    "greek": "σήμερα καιρός είναι πολύ καλός",
    "arabic": "الطقس جميل جدا في مدينتنا اليوم",
    "hindi": "आज हमारे शहर में मौसम बहुत अच्छा है",
    "korean": "오늘 우리 도시의 날씨가 정말 좋다",
    "vietnamese": "hôm nay thời tiết rất đẹp",
}
WITHOUT_SPACES = {
    "chinese": "今天我们城市的天气非常好",
    "japanese": "きょうはコーヒーを飲みながら本をよんだ",
    "thai": "วันนี้อากาศในเมืองดีมาก",
    "khmer": "ថ្ងៃនេះអាកាសធាតុល្អណាស់",
    "burmese": "မြန်မာစာကောင်းတယ်",
}
TEXTS = WITH_SPACES | WITHOUT_SPACES
ENGLISH = ["The", "cat's", "mat,", "3.5", "U.S.", "e-mail", "x_y", "&amp;", "an", "(2)", "a", "end."]


def drawn(words, joint, seed=0):
    """Answers, and references that differ from them in one word."""
    chance = random.Random(seed)
    rows = [chance.choices(words, k=chance.randint(4, 12)) for _ in range(20)]
    changed = [[*row[:2], chance.choice(words), *row[3:]] for row in rows]
    return [list(map(joint.join, each)) for each in (rows, changed)]


def in_script(script):
    """Also the same rows with an English-like word for each of theirs."""
    joint = " " if script in WITH_SPACES else ""
    words = TEXTS[script].split() if joint else list(TEXTS[script])
    return drawn(words, joint), drawn([f"w{words.index(word)}" for word in words], " ")


def rouge(answers, references):
    scores = list(map(RougeScorer(ROUGE).score, references, answers))
    return {name: sum(each[name].fmeasure for each in scores) / len(scores) for name in ROUGE}


def metrics(answers, references):
    return text_metrics(text_tally(answers, references))


def test_english_has_the_scores_of_the_libraries():
    answers, references = drawn(ENGLISH, " ")
    found = metrics(answers, references)
    assert {name: found[name] for name in ROUGE} == pytest.approx(rouge(answers, references))
    assert found["bleu"] == pytest.approx(sacrebleu.corpus_bleu(answers, [references]).score)
    assert found["chrf"] == pytest.approx(sacrebleu.corpus_chrf(answers, [references]).score)


@pytest.mark.parametrize("script", TEXTS)
def test_a_text_matches_itself(script):
    found = metrics([TEXTS[script]], [TEXTS[script]])
    assert found == pytest.approx({"exact_match": 1, **dict.fromkeys(ROUGE, 1), "bleu": 100, "chrf": 100})


@pytest.mark.parametrize("script", TEXTS)
def test_every_script_scores_as_the_same_words_do_in_english(script):
    (answers, references), english = in_script(script)
    found = metrics(answers, references)
    assert {name: found[name] for name in ROUGE} == pytest.approx(rouge(*english))
    f1 = answer_tally(answers, [[each] for each in references])["f1"]
    # Both are the F1 of two bags of words.
    assert f1 / len(answers) == pytest.approx(rouge(*english)["rouge1"])
    wer = TranscriptMetrics().compute(transcript_tally(answers, references))["wer"]
    assert wer == pytest.approx(jiwer.wer(english[1], english[0]))


@pytest.mark.parametrize(
    ("texts", "tokenizer"),
    [
        (drawn([*TEXTS["chinese"], "。", "“", "GPU", "3.5", "2024"], ""), "zh"),
        *((in_script(script)[0], "char") for script in WITHOUT_SPACES),
        *((in_script(script)[0], "13a") for script in WITH_SPACES),
    ],
)
def test_bleu_is_sacrebleus_with_the_scripts_tokenizer(texts, tokenizer):
    expected = sacrebleu.corpus_bleu(texts[0], texts[1:], tokenize=tokenizer).score
    assert metrics(*texts)["bleu"] == pytest.approx(expected)
    assert 30 < expected < 100


def test_scores_of_mixed_scripts_do_not_depend_on_the_partitions():
    rows = [row for script in TEXTS for row in zip(*in_script(script)[0], strict=True)]
    whole, total = metrics(*zip(*rows, strict=True)), Counter()
    random.Random(0).shuffle(rows)
    for start in range(0, len(rows), 3):
        total.update(text_tally(*zip(*rows[start : start + 3], strict=True)))
    assert text_metrics(total) == pytest.approx(whole)


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("北京。", "北京"),
        ("今天 天气 很好", "今天天气很好"),
        ("«Москва»", "москва"),
        (unicodedata.normalize("NFD", "thời tiết"), "thời tiết"),
    ],
)
def test_punctuation_case_and_spacing_do_not_count_in_any_script(answer, reference):
    assert answer_tally([answer], [[reference]])["exact_match"] == 1
    assert metrics([answer], [reference])["rougeL"] == 1
    tally = transcript_tally([answer], [reference])
    assert tally["wer"] == tally["cer"] == 0
