"""The public data sets that the benchmarks read, as lists of rows. docs/benchmarks.md credits them."""

import csv
import json
from pathlib import Path


def ag_news(data: Path) -> list[dict]:
    with (data / "ag_news" / "test.csv").open(newline="", encoding="utf-8") as file:
        return [
            {"text": f"{title} {body}", "label": int(topic) - 1} for topic, title, body in csv.reader(file)
        ]


def banking77(data: Path, split: str) -> list[dict]:
    with (data / "banking77" / f"{split}.csv").open(newline="", encoding="utf-8") as file:
        return [{"text": row["text"], "label": row["category"]} for row in csv.DictReader(file)]


def banking77_pairs(data: Path, split: str) -> list[dict]:
    """Each question with the name of its intent."""
    return [
        {"text": row["text"], "text_pair": row["label"].replace("_", " ")} for row in banking77(data, split)
    ]


def instructions(data: Path) -> list[dict]:
    """As chats of one turn. The short system message stands in for a template's longer one."""
    [file] = (data / "preferences").glob("*.json")
    return [
        {
            "messages": [
                {"role": "system", "content": "Answer."},
                {"role": "user", "content": f"{row['instruction']} {row['input']}".strip()},
                {"role": "assistant", "content": row["output"]},
            ]
        }
        for row in json.loads(file.read_text(encoding="utf-8"))
    ]


def wnut17(data: Path, name: str) -> list[dict]:
    rows, pairs = [], []
    for line in [*(data / "wnut17" / name).read_text(encoding="utf-8").split("\n"), ""]:
        if line.strip():
            pairs.append(line.rsplit("\t", 1))
        elif pairs:
            rows.append({"text": [word for word, _ in pairs], "label": [tag for _, tag in pairs]})
            pairs = []
    return rows


def wikitext2(data: Path, split: str) -> list[dict]:
    lines = (data / "wikitext2" / f"{split}.txt").read_text(encoding="utf-8").split("\n")
    return [{"text": line.strip()} for line in lines if line.strip()]


def stsb(data: Path, split: str) -> list[dict]:
    with (data / "stsb" / f"{split}.csv").open(newline="", encoding="utf-8") as file:
        return [{"text": a, "text_pair": b, "score": float(score)} for a, b, score in csv.reader(file)]


def trec_qa(data: Path, split: str) -> list[dict]:
    with (data / "trec_qa" / f"{split}.csv").open(newline="", encoding="utf-8") as file:
        return [
            {"text": row["qtext"], "text_pair": row["atext"], "label": int(row["label"])}
            for row in csv.DictReader(file)
        ]


def xquad(data: Path) -> list[dict]:
    return [
        {"question": asked["question"], "context": part["context"], "answer": asked["answers"][0]["text"]}
        for article in json.loads((data / "xquad" / "xquad.en.json").read_bytes())["data"]
        for part in article["paragraphs"]
        for asked in part["qas"]
    ]


def spoken_digits(data: Path) -> list[dict]:
    words = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    return [
        {"audio": file.read_bytes(), "label": words[int(file.name[0])], "speaker": file.name.split("_")[1]}
        for file in sorted((data / "spoken_digits").glob("*.wav"))
    ]


def preferences(data: Path) -> list[dict]:
    [file] = (data / "preferences").glob("*.json")
    return [
        {
            "prompt": f"{row['instruction']} {row['input']}".strip(),
            "chosen": row["chosen"],
            "rejected": row["rejected"],
        }
        for row in json.loads(file.read_bytes())
    ]
