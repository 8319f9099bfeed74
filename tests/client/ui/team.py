"""A server that authenticates, with a team's jobs and models on it, and a console for each kind of user."""

from contextlib import suppress

import sparkloom as sl
from sparkloom_server.store.store import Store
from sparkloom_server.tokens import Tokens
from tests.routers import router, tickets, weak_router
from tests.server.coordinator.cascade import sorting
from tests.topics import tiny_encoder, topic_rows

# What would run, or at least not show, if a page took it for HTML or a template.
MARKUP = """<img src=x onerror=alert(1)>"'&{{7*7}}"""
COLUMN = "<i>the text"
USERS = {
    "writer": ("support", "ada"),
    "reader": ("support", "bob", "reader"),
    "admin": ("platform", "cy"),
    "newcomer": ("research", "eve"),
}


def settings(folder, served):
    values = {
        "authentication": "tokens",
        "admins": "platform",
        "checkpointSeconds": 1,
        "tenant.support.allowedRoots": folder.parent.anchor,
        "tenant.support.maxRunningJobs": 1,
        **{"endpoint.big.url": served.url, "endpoint.big.model": MARKUP, "endpoint.big.tenants": "support"},
    }
    return {f"spark.sparkloom.{name}": value for name, value in values.items()}


def marked_rows(count, seed=0):
    return [
        {COLUMN: row["text"], "label": row["label"].replace("animals", MARKUP)}
        for row in topic_rows(count, seed=seed)
    ]


class Team:
    def __init__(self, server):
        self.server, self.folder = server, server.folder
        self.tokens = Tokens(Store(str(server.store)))
        self.urls = {name: self.url_of(*user) for name, user in USERS.items()}

    def url_of(self, *user):
        return f"{self.server.url}/;token={self.tokens.create(*user)[0]}"

    def train(self, name, model=None, **options):
        usual = {"task": sl.TextClassification(text=COLUMN), "workers": 1, "batch_size": 8, "validation": 0.2}
        usual |= {"optimizer": sl.AdamW(lr=5e-3), "eval_steps": 10}
        return self.loom.train(
            model or tiny_encoder().as_uri(), marked_rows(120), name=name, **usual | options
        )

    def upload(self, name, folder, task=None):
        return self.loom.upload(folder, name=name, task=task, progress=False)

    def work(self, loom, served):
        """Tests may read all this, and must change none of it."""
        self.loom = loom
        self.first = _ended(self.train("topics", epochs=3))
        self.model = loom.model("topics:1")
        self.second = _ended(self.train("topics", self.model, epochs=2, optimizer=sl.AdamW(lr=1.23456e-3)))
        self.failed = _ended(self.train("diverges", epochs=1, optimizer=sl.SGD(lr=1e30), max_grad_norm=0))
        sorting.Sorter(served, rows := sorting.tickets(300, noise=0))
        output = {"to": self.folder / "sorted", "key": "id"}
        self.cascade = _ended(loom.score("endpoint:big", sorting.inputs(rows), **output, **sorting.asking()))
        served.reset()
        self.model.evaluate(marked_rows(60, seed=5))
        self.model.share("research")
        self.upload("router", weak_router()).set_alias("production", note=MARKUP)
        self.upload("router", router()).set_alias("production", if_better_on=tickets(150), by="region")
        loom.create_function("route", "router@production")
        loom.create_function("topic", self.model)
        loom.create_function("shout", "endpoint:big", template="<b>{the body}</b>")


def _ended(job):
    with suppress(sl.TrainingError):
        job.wait(timeout=300, progress=False)
    return job
