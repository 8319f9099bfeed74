"""Turns a slow prompt into a fast classifier, without a single label."""

import time

import pandas as pd
from arguments import parse_arguments

import sparkloom as sl

# The data: AG News (Zhang, Zhao and LeCun 2015). Its labels serve only to judge the two models.
arguments = parse_arguments(__doc__, data="the folder ag_news")
loom = sl.connect(arguments.remote)
TOPICS = [" World", " Sports", " Business", " Technology"]
TEMPLATE = """Rebels and army agree to a ceasefire
Section: World

Lakers beat Celtics in overtime
Section: Sports

New software speeds up web search
Section: Technology

Retailer's profit falls as oil prices rise
Section: Business

{text}
Section:"""
news = pd.read_csv(arguments.data / "ag_news" / "test.csv", names=["topic", "title", "body"])
news = news.assign(text=news["title"] + " " + news["body"]).sample(1500, random_state=1)
held_out, unlabelled = news[:300], news[300:][["text"]]

teacher = loom.pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
asking = {"template": TEMPLATE, "chat": False, "choices": TOPICS, "precision": "fp32"}
task = sl.TextClassification()
student = loom.train(
    "google/bert_uncased_L-2_H-128_A-2", unlabelled, task=task, teacher=teacher, teacher_options=asking
).wait()

for name, model, options, field in (("Teacher", teacher, asking, "text"), ("Student", student, {}, "label")):
    texts = held_out["text"].tolist()
    model.predict(texts[:8], **options)  # Loads the model.
    began = time.perf_counter()
    found = model.predict(texts, **options)
    speed = len(texts) / (time.perf_counter() - began)
    right = sum(row[field] == TOPICS[topic - 1] for row, topic in zip(found, held_out["topic"], strict=True))
    print(f"{name}: {right / len(texts):.1%} right, {speed:,.0f} rows a second", flush=True)
