"""Fills a local store with copies of its own jobs and models, as if a team had used it for three months."""

import os
import posixpath
import random
import shutil
import time
from pathlib import Path

from msgspec.structs import replace
from pyspark.sql.connect.proto import DataType

from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_protos.v1.jobs_pb2 import Failure
from sparkloom_server.coordinator.tenancy.job_records import CANCELLED, FAILED, SUCCEEDED, TrainingJob
from sparkloom_server.coordinator.tenancy.namespace import Namespaces
from sparkloom_server.coordinator.tenancy.records import (
    AliasChange,
    AliasRecord,
    FunctionRecord,
    ModelRecord,
    alias_id,
)
from sparkloom_server.store import codec
from sparkloom_server.store.days import day_of
from sparkloom_server.store.store import Store

# Half of the versions have this name, and each of them was trained from the one before.
BUSIEST = "router"
_DAY = 24 * 3600
_PEOPLE = ("ada", "grace", "linus", "margaret", "nightly")
_SUBJECTS = ("invoices", "reviews", "spam", "tickets", "urgency", "language", "products", "claims")
_FAILURES = (
    Failure(kind="TrainingError", message="The loss became NaN at step 212. Lower the learning rate."),
    Failure(kind="DataError", message="Row 10,482 has the label 'n/a', which is not one of the classes."),
    Failure(kind="StoreError", message="Cannot write a checkpoint: No space left on device."),
    Failure(kind="TrainingError", message="A worker ran out of memory.\nLower batch_size, or use LoRA."),
)


def fill(folder, tenant, *, jobs=10_000, versions=1000, retention_days=7, seed=0):
    """Adds to what the tenant has, up to these numbers. The store's server must be stopped.

    The tenant needs a training job that has stored its model. Its scoring jobs, cascades, and failed or
    cancelled jobs with their checkpoints are copied too. Files are hard links, so they take little room.
    """
    crowd = _Crowd(Path(folder), tenant, retention_days, random.Random(seed))
    chance, namespace, now = crowd.chance, crowd.namespace, time.time()
    real = sorted((job for job in namespace.jobs.every() if job.finished), key=lambda job: job.created_at)
    trained = [job for job in real if isinstance(job, TrainingJob) and namespace.models.get(job.id)]
    count, models = jobs - len(namespace.jobs.every()), versions - len(namespace.named_models())
    if not trained or models > count:
        raise ValueError("The tenant needs a trained model, and each new version a new job.")
    publishing = set(chance.sample(range(count), models))
    for number, at in enumerate(sorted(now - chance.uniform(0.2, 90) * _DAY for _ in range(count))):
        name = f"{chance.choice(_SUBJECTS)}-{chance.randrange(1 + versions // 40)}"
        if number in publishing:
            crowd.add_version(chance.choice(trained), chance.choice((BUSIEST, name)), at)
        else:
            job = chance.choice(real)
            status = chance.choices((SUCCEEDED, FAILED, CANCELLED), (6 * (job.status == SUCCEEDED), 3, 1))[0]
            crowd.add_job(job, name if isinstance(job, TrainingJob) else f"score-{name}", status, at)
    crowd.add_aliases()


class _Crowd:
    def __init__(self, root, tenant, retention_days, chance):
        self.root, self.chance, self.kept_since = root, chance, time.time() - retention_days * _DAY
        self.namespace = Namespaces(Store(str(root))).of(tenant)
        self.home = root / self.namespace.folder
        self.versions = {}
        for model in self.namespace.named_models():
            self.versions.setdefault(model.name, []).append(model)

    def add_job(self, real, name, status, at, base_model=None):
        is_kept, seconds = at > self.kept_since, self.chance.lognormvariate(5.5, 1.2) % 14_000
        folders = [part.snapshot.folder for part in real.parts if part.snapshot]
        folders += filter(None, (getattr(part, "failures", "") for part in real.parts))
        old_ids = [real.id, *(part.id for part in real.parts), *map(posixpath.basename, folders)]
        job, ids = self._copy(real, type(real), old_ids)
        for old, new in ids.items():
            for place in ("history/{}.json", *["logs/{}.json", "snapshots/{}", "work/{}"] * is_kept):
                self._link(place.format(old), place.format(new))
        parts = [
            replace(part, name=name, base_model=base_model or part.base_model, ended=status == SUCCEEDED)
            for part in job.parts
        ]
        job = replace(
            job,
            parts=parts if is_kept else [_expired(part) for part in parts],
            person=self.chance.choice(_PEOPLE),
            status=status,
            failure=self.chance.choice(_FAILURES) if status == FAILED else None,
            step=job.step if status == SUCCEEDED else self.chance.randint(0, job.step),
            created_at=at,
            resumed_at=None,
            finished_at=at + seconds + self.chance.uniform(1, 60),
            run_seconds=seconds,
            slot_seconds=seconds * job.slots,
            slot_days={day_of(at): seconds * job.slots},
        )
        self._write("jobs", job)
        return job

    def add_version(self, real_job, name, at):
        earlier, real = self.versions.setdefault(name, []), self.namespace.model(real_job.id)
        job = self.add_job(real_job, name, SUCCEEDED, at, earlier[-1].title if earlier else None)
        folders = sorted({posixpath.dirname(file.path) for file in real.model_spec.files.values()})
        model, ids = self._copy(replace(real, exports={}), ModelRecord, map(posixpath.basename, folders))
        for old, new in ids.items():
            self._link(f"files/{old}", f"files/{new}")
        share = self.chance.uniform(0.85, 1)
        model = replace(
            model,
            id=job.id,
            job_id=job.id,
            name=name,
            version=len(earlier) + 1,
            base_model=job.parts[0].base_model,
            created_at=job.finished_at,
            metrics={metric: repr(float(value) * share) for metric, value in real.metrics.items()},
        )
        earlier.append(model)
        self._write("models", model)

    def add_aliases(self):
        """Each name with several versions gets "production", and a function that follows it."""
        returns = DataType(string={}).SerializeToString()
        for name, models in self.versions.items():
            if len(models) < 2 or self.namespace.aliases.get(key := alias_id(name, "production")):
                continue
            chosen = models[:-1][:: 1 + len(models) // 50]
            who = (self.namespace.owner, self.chance.choice(_PEOPLE), "weekly retraining")
            history = [AliasChange("set", each.version, each.created_at, self._id(), *who) for each in chosen]
            self._write(
                "aliases", AliasRecord(key, name, "production", [each.id for each in chosen], history)
            )
            function = f"call_{name.lower().replace('-', '_').replace('.', '_')}"
            self._write(
                "functions", FunctionRecord(function, "", key, InferenceOptions(), time.time(), returns)
            )

    def _copy(self, record, kind, old_ids):
        """The record with a new id in place of each of these, in its paths too."""
        text, ids = codec.encode(record), {old: self._id() for old in old_ids}
        for old, new in ids.items():
            text = text.replace(old.encode(), new.encode())
        return codec.decode(text, kind), ids

    def _id(self):
        return f"{self.chance.getrandbits(128):032x}"

    def _link(self, source, target):
        if (self.home / source).is_dir():
            shutil.copytree(self.home / source, self.home / target, copy_function=os.link)
        elif (self.home / source).exists():
            os.link(self.home / source, self.home / target)

    def _write(self, kind, record):
        """Not through the store, which would wait for the disk each time."""
        (self.home / kind).mkdir(exist_ok=True)
        (self.home / kind / f"{record.id}.json").write_bytes(codec.encode(record))


def _expired(part):
    part = part.expired()
    return replace(part, failures="") if hasattr(part, "failures") else part
