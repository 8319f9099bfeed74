"""A user's script, which test_types.py checks but never runs. Exactly the marked lines are errors."""

import os
from pathlib import Path
from typing import Any, Literal, assert_type

from pyspark.ml import Pipeline
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

import sparkloom as sl
from sparkloom.ml import Estimator, Transformer

loom = sl.connect(SparkSession.builder.remote("sc://localhost").getOrCreate())
assert_type(loom.spark, SparkSession)
news = loom.spark.table("news")
task = sl.TextClassification(text="body", label="topic", class_weights="balanced")
rows = [{"body": "Stocks fell", "topic": "business"}]
asking: sl.PredictOptions = {"template": "{body}", "choices": ["a", "b"]}
shared: sl.TrainOptions = {"task": task, "epochs": 0.5, "validation": rows}

job = loom.train("org/bert", news, task=task, epochs=2, precision="bf16", token=os.environ.get("HF_TOKEN"))
model = job.wait()
assert_type(model, sl.Model)
assert_type(job.resume().wait(), sl.Model)
assert_type(job.status, Literal["submitting", "queued", "running", "succeeded", "failed", "cancelled"])
assert_type(loom.train(model, rows, dry_run=True, **shared), sl.MemoryPlan)
assert_type(loom.sweep(model, news, search={"learning_rate": [1e-4]}, **shared).wait(), sl.Model)
loom.train(model, sl.HubDataset("imdb", split="test"), validation=0.1, bf16=True, freeze="bert.*")
loom.train(model, Path("photos"), optimizer=sl.AdamW(lr=1e-4), strategy=sl.FedAvg(sync_every="epoch"))
loom.train(model, news, training_arguments={"num_train_epochs": 1}, lora=sl.LoRA(target_modules=["q"]))
loom.train(model, news, teacher="large", teacher_options=asking, loss_fn=lambda model, batch: 0)
loom.train("org/bert", news, task=task, epochs="three")  # wrong
loom.train("org/bert", news, task=task, epoch=3)  # wrong
loom.train("org/bert", news, task=task, precision="fp16")  # wrong
loom.train("org/bert", news, task=task, strategy="fedavg")  # wrong
loom.train("org/bert", news, task=task, teacher_options={"choice": ["a"]})  # wrong
loom.train("org/bert", "news.csv", task=task)  # wrong
loom.sweep(model, news, search={}, workers=1.5)  # wrong
loom.pretrained("org/bert", revison="main")  # wrong
model.show()  # wrong

scoring = loom.score("topics@production", news, to=Path("scored"), key="id", all_scores=True)
assert_type(scoring.wait(), DataFrame)
assert_type(scoring.resume().wait(), DataFrame)
cascade = loom.score(model, news, to="s3a://corp/scored", key="id", agreement=0.95, recall={3: 0.99}, seed=0)
assert_type(cascade.resume().report().certified, float | None)
assert_type(cascade.student, sl.Model)
assert_type(cascade.wait(), DataFrame)
assert_type(loom.score(model, news, to_table="scored", key="id", agreement=0.9, **asking), sl.CascadeJob)
assert_type(loom.score(model, news, to_table="scored", key="id", **asking), sl.ScoringJob)
scoring.report()  # wrong
loom.score(model, news, to="s3a://corp/scored", key="id", confidence=0.99)  # wrong
loom.score(model, news, to="s3a://corp/scored", key="id", agreement=0.9, recall=0.99)  # wrong
loom.job("3f2a").wait().show()
loom.score(model, news, to="s3a://corp/scored", key="id", threshold="high")  # wrong
loom.score(model, news, to="s3a://corp/scored")  # wrong
loom.score(model, sl.HubDataset("imdb"), to="s3a://corp/scored", key="id")  # wrong

assert_type(model.predict(["a", None], max_length=256), list[Any])
assert_type(model.transform(news, **asking), DataFrame)
assert_type(model("body", F.col("title"), details=True), Column)
assert_type(model.generate(F.col("body"), max_new_tokens=20, schema=StructType()), Column)
assert_type(model.generate(sl.prompt("{body}"), choices=["a", "b"]), Column)
assert_type(model.generate(["Once upon"], template=sl.prompt("{body}"), stop_strings="."), list[Any])
assert_type(model.forward(input_ids=[[1, 2]], logits_to_keep=1), list[Any])
assert_type(model.forward(input_ids="ids"), Column)
assert_type(model.evaluate(news, label="section", generate=True, num_beams=2)["accuracy"], float)
model.predict(["a"], precision="int4")  # wrong
model.transform(news, all_score=True)  # wrong
model("body", top_k=0.5)  # wrong
model.generate(["a"], temperature="hot")  # wrong
model.generate(F.col("body"), max_tokens=20)  # wrong
model.evaluate(news, lable="section")  # wrong
model.evaluate(news, label=3)  # wrong
model.register("topic", details="yes")  # wrong
loom.create_function("topic", model, detail=True)  # wrong

sl.TextClassification(txt="body")  # wrong
sl.TextClassification(problem_type="ranking")  # wrong
sl.ImageClassification(augment=["blur"])  # wrong
sl.DiLoCo(compression="zip")  # wrong
sl.AdamW(2e-4)  # wrong
sl.LoRA(r="8")  # wrong
sl.HubDataset("imdb", splits="test")  # wrong

estimator = Estimator("org/bert", task=task, epochs=1, output_field="label")
Pipeline(stages=[estimator, Transformer(model, inference_options=asking)]).fit(news, {estimator.epochs: 6})
Estimator("org/bert", task=task, epochs="three")  # wrong
Transformer(model, inference_options={"logit": True})  # wrong
