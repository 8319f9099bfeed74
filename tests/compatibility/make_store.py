"""Keeps what a release stores, for later ones to open. Run once: python -m tests.compatibility.make_store"""

import tarfile
import tempfile
import warnings
from pathlib import Path

import sparkloom as sl
from sparkloom_protos import __version__
from tests.server.coordinator.cascade.sorting import inputs, tickets
from tests.server.tasks.text.text_models import causal, in_16_bits, sentences
from tests.servers import TRUSTING, serving, until
from tests.topics import tiny_encoder, topic_rows


def fill(loom, folder):
    usual = {"task": sl.TextClassification(), "workers": 2, "learning_rate": 5e-3}
    topics = loom.train(tiny_encoder().as_uri(), topic_rows(240), name="topics", epochs=4, **usual).wait()
    topics.set_alias("production")
    second = loom.train(topics, topic_rows(60, seed=1), name="topics", max_steps=2, **usual).wait()
    loom.compare([topics, second], topic_rows(90, seed=2))
    second.set_alias("production", note="Retrained")
    loom.rollback("topics@production", note="No better")
    topics.share("fixture")
    loom.create_function("topic", "topics@production", all_scores=True)
    rows = loom.spark.createDataFrame([(1, "cat dog"), (2, None)], "id int, text string")
    loom.score(topics, rows, to=folder / "scored", key="id").wait()
    cascade = {"agreement": 0.9, "student": tiny_encoder().as_uri(), "seed": 0}
    loom.score(topics, inputs(tickets(900)), to=folder / "sorted", key="id", **cascade).wait()
    topics.predict(["cat", "dog", "rome"])

    texts, base = [{"text": text} for text in sentences(16)], in_16_bits(causal("llama")).as_uri()
    loom.train(base, texts, task=sl.CausalLM(text="text"), name="writer", lora=sl.LoRA(), max_steps=2).wait()

    # Large enough to be encoded while it trains.
    large = {"name": "large", "max_steps": 400, "save_steps": 20, "validation": 0.002, **usual}
    job = loom.train(tiny_encoder().as_uri(), topic_rows(9 * 4096), strategy=sl.DiLoCo(), **large)
    until(lambda: job.info().get("checkpoint_step"))
    job.cancel()
    until(lambda: job.status == "cancelled")


def as_nobodys(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    warnings.simplefilter("ignore", sl.TrainingWarning)
    with tempfile.TemporaryDirectory() as name:
        with (
            serving(name, conf=TRUSTING) as server,
            sl.connect(f"{server.url}/;user_id={__version__}") as loom,
        ):
            fill(loom, Path(name))
        with tarfile.open(Path(__file__).with_name(f"store-{__version__}.tar.gz"), "x:gz") as archive:
            for part in ("format.json", "owners"):
                archive.add(server.store / part, part, filter=as_nobodys)


if __name__ == "__main__":
    main()
