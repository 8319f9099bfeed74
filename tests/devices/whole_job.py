"""A job's stages with the workers' own code, in this process: prepare, train, publish and predict."""

from contextlib import ExitStack
from dataclasses import replace

import pyarrow as pa

from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_protos.v1.tasks_pb2 import Task
from sparkloom_protos.v1.training_pb2 import ModelOptions, TrainingOptions
from sparkloom_server.coordinator.training.planning import resolve
from sparkloom_server.executor.channel import EVENTS, Channel
from sparkloom_server.executor.device import Slot, borrowing, claim_device
from sparkloom_server.executor.environment import Environment
from sparkloom_server.executor.gpus import visible_gpus
from sparkloom_server.inference.loaded import ModelOnExecutor
from sparkloom_server.inference.prediction import Predict
from sparkloom_server.store import codec
from sparkloom_server.store.arrow_streams import read_table
from sparkloom_server.store.folders import put_folder
from sparkloom_server.store.layout import open_format
from sparkloom_server.store.store import Store
from sparkloom_server.store.tables import put_block, put_table
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.tasks.opening import open_task
from sparkloom_server.tasks.saved_task import read_saved
from sparkloom_server.training.data.encoding import RowsToEncode, block_starts
from sparkloom_server.training.exchanges.gang import GangWorker
from sparkloom_server.training.exchanges.process_group import ProcessGroup
from sparkloom_server.training.export import write_model
from sparkloom_server.training.model_cache import drop_kept_model
from sparkloom_server.training.preparation import Widening, prepare_share
from sparkloom_server.training.rounds import EarlyStopping
from sparkloom_server.training.run import Event, Run
from tests.server.tasks.by_hand import by_role, settled

# Two rounds. SGD, because Adam turns a difference in rounding into a whole step.
_USUAL = {
    "max_steps": 4,
    "batch_size": 4,
    "precision": "fp32",
    "optimizer": {"sgd": {"lr": 0.05, "momentum": 0.9}},
    "strategy": {"fedavg": {"sync_every": 2}},
}


def on_cpu():
    return borrowing(Slot(1))


def on_gpu():
    """The host's last, so that whatever falls back on the first meets a tensor that is elsewhere."""
    return borrowing(Slot(1, visible_gpus()[-1]))


def task_message(case):
    return Task(**{case.kind.replace("-", "_"): case.message or case.fields})


class WholeJob:
    """Each method runs on the device of `on_cpu` or `on_gpu`."""

    def __init__(self, folder, case, *, lora=False, **options):
        """`lora` may be the fields of LoRA's message."""
        self.store, self._case, self._stages = Store(str(folder)), case, 0
        files = put_folder(self.store, base, "base") if (base := case.model()) else {}
        spec = ModelSpec(
            task_message(case),
            files,
            options=ModelOptions(lora={"r": 2} if lora is True else lora or None),
        )
        rows = [pa.Table.from_pylist(case.rows(count, seed)) for seed, count in enumerate((16, 4))]
        task = settled(open_task(spec, self.store), rows[0])
        spec = replace(spec, task=spec.settled_by(task), labels=task.labels)
        tables = [
            self._table([put_block(self.store, "rows", by_role(each, task.training_columns()))])
            for each in rows
        ]
        ranges = [RowsToEncode(table, block_starts(table), validates=table is tables[1]) for table in tables]
        options = TrainingOptions(**_USUAL | options)
        first = prepare_share(str(folder), spec, options, Widening(0, 0), ranges, 1, self._channel())
        examples, validation = (
            self._table(first.encoded[0].training),
            self._table(first.encoded[1].validation),
        )
        settings = resolve(options, 1, examples.rows, gang=True).settings
        self.run = Run("job", "job", spec, settings, examples, validation, False)
        self.start, self.rounds = first.round_zero, []
        # What the memory plan learns from the first stage.
        self.longest, self.trained = first.encoded[0].longest, first.slices[-1].stop

    def train(self, start, *, one_round=False):
        """With a model that is built anew, as in another process. Gives the last checkpoint."""
        events = train_worker(self.run, self._channel(), ProcessGroup(0, 1), start, one_round=one_round)
        self.rounds += [each.round for each in events if each.round]
        return events[-1].share

    def publish(self, checkpoint):
        written = write_model(self.run, checkpoint, "base", "model", self._channel())
        return self.run.model_spec.trained(written.files)

    def _table(self, blocks):
        return put_table(self.store, "tables", blocks)

    def _channel(self):
        self._stages += 1
        return Channel(self.store, f"stages/{self._stages}", 0, 600)


def train_worker(run, channel, group, start, *, one_round=False):
    """Gives the events that it sent."""
    drop_kept_model()
    with channel, ExitStack() as leaving:
        worker = GangWorker(run, channel, group, claim_device(), start, leaving)
        channel.stop_requested = one_round
        worker.train(start.step, EarlyStopping(run.settings), checkpoint_seconds=600)
    names = (f"{channel.index}-{number + 1}" for number in range(channel._events_sent))
    return [codec.decode(channel.store.read(f"{channel.folder}/{EVENTS}/{name}"), Event) for name in names]


def pretrained(store, message, folder):
    spec = ModelSpec(message, put_folder(store, folder, "models"))
    saved = read_saved(spec.folder(store))
    spec = replace(spec, task=saved.task_for(message), labels=saved.labels_for(message))
    (task := open_task(spec, store)).settle_pretrained()
    return replace(spec, task=spec.settled_by(task), labels=task.labels)


def predict(store, spec, rows, **options):
    """As a runner does, for an Arrow table of the model's inputs."""
    environment = Environment(store, open_format(store).store_id)
    model = ModelOnExecutor(environment, "model", spec, options.get("precision", ""))
    answers = Predict(model, "predict", InferenceOptions(**options))(rows, b"")
    return read_table(answers)["prediction"].to_pylist()
