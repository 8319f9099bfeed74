"""No message lets a stranger read or change what ada owns. The cases come from the protocol's descriptors."""

import hashlib
import uuid
from types import SimpleNamespace

import grpc
import pytest
from google.protobuf import message_factory
from pyspark.sql.connect import proto
from pyspark.sql.connect.proto import base_pb2

import sparkloom as sl
from sparkloom.transport import spark
from sparkloom_protos.v1.service_pb2 import Call, Command, Operator, Query, Reply
from sparkloom_server.store.layout import owner_folder
from tests.server.coordinator.tenancy.office import train, upload
from tests.servers import contents_of, until
from tests.topics import tiny_encoder

COLUMN = proto.Expression(literal={"string": "cat"}).SerializeToString()
# What each kind needs besides the thing that it names. A kind that is missing here fails its test.
REST = {
    **{
        f"Command.{kind}": {"task": {"text_classification": {"text": "other"}}}
        for kind in ("train", "plan_training")
    },
    **{f"Command.{kind}": {} for kind in ("cancel_job", "resume_job", "import_model", "export_model")},
    "Command.share_model": {"tenant": "eve"},
    "Command.upload_chunk": {"data": b"{}"},
    "Command.finish_upload": {"upload_id": "0" * 32, "name": "mine"},
    "Command.check_cluster": {},
    "Command.open_endpoint": {"name": "big"},
    **{f"Query.{kind}": {} for kind in ("server", "outcome", "job", "history", "model", "read_file")},
    **{f"Query.{kind}": {"all_tenants": True} for kind in ("jobs", "models", "aliases")},
    **{f"Query.{kind}": {} for kind in ("evaluate", "watch_job", "examples", "progress", "upload")},
    "Call.call": {"arguments": [COLUMN]},
    "Command.evaluate_dataset": {},
    "Command.score": {},
    "Command.cascade": {},
    "Command.set_alias": {"alias": "live"},
    "Command.promote": {"alias": "proven"},
    "Command.compare": {},
    "Query.results": {},
    "Command.create_function": {"name": "mine"},
    "Command.register_model": {"name": "in_session"},
    **{f"Operator.{kind}": {} for kind in ("chunk_rows", "nearest", "duplicates", "judge_labels")},
    "Query.log": {},
    "Query.spread": {},
    "Operator.spread_rows": {},
    "Operator.failed_rows": {},
    **{f"Query.{kind}": {} for kind in ("functions", "usage", "endpoints", "storage", "cluster")},
    "Command.drop_function": {},
    **{f"Command.{kind}": {"alias": "live"} for kind in ("rollback", "drop_alias")},
    # Last, since ada's own use of them leaves nothing to name.
    **{f"Command.{kind}": {} for kind in ("delete_job", "delete_model")},
}
# From each field that names something of a tenant's to what it names.
NAMING = {
    "JobRef.id": "job",
    "Train.data_of_job": "job",
    "CommandRef.id": "job",
    "ModelRef.id": "model",
    "ModelName.name": "name",
    "FunctionRef.name": "function",
    "UploadChunk.upload_id": "upload",
    "UploadRef.upload_id": "upload",
    "FinishUpload.upload_id": "model",
    "FinishUpload.model_id": "model",
}
READERS_MAY = {
    "check_cluster",
    "compare",
    "evaluate_dataset",
    "export_model",
    "import_model",
    "open_endpoint",
    "plan_training",
    "register_model",
}
NOT_A_TENANTS = {"HubModel.id", "EndpointSettings.model", "TrainingOptions.metric_for_best_model"}
KINDS = {
    f"{envelope.DESCRIPTOR.name}.{field.name}": (envelope, field)
    for envelope in (Command, Query, Call, Operator)
    for field in envelope.DESCRIPTOR.fields
    if field.message_type and field.name != "client"
}
RPCS = list(base_pb2.DESCRIPTOR.services_by_name["SparkConnectService"].methods)


def naming_fields(descriptor, path=(), seen=()):
    for field in descriptor.fields:
        key = f"{descriptor.name}.{field.name}"
        if key in NAMING:
            yield (*path, field.name), NAMING[key]
        elif field.message_type and field.message_type not in seen:
            yield from naming_fields(field.message_type, (*path, field.name), (*seen, descriptor))
        elif field.type == field.TYPE_STRING and field.name.rpartition("_")[2] in ("id", "job", "model"):
            assert key in NOT_A_TENANTS, f"Say in NAMING what {key} names."


def probes(kind, things, owner=None):
    """The kind with each of its naming fields pointed at one of `things`, or plain if it has none."""
    envelope, field = KINDS[kind]
    for path, what in list(naming_fields(field.message_type)) or [((), None)]:
        message = envelope(client=spark.PEER, **{field.name: REST[kind]})
        part = request = getattr(message, field.name)
        request.SetInParent()
        if kind in ("Command.train", "Command.plan_training") and path[0] != "model":
            request.model.folder_uri = things.folder
        if "teacher" in path:
            request.data.relation = proto.Relation(sql={"query": "SELECT 'cat' AS other"}).SerializeToString()
        # Without it, a student that is found gets another refusal than one that is not.
        if kind == "Command.cascade" and path[0] == "score":
            request.agreement = 0.9
        if kind == "Query.read_file":
            request.sha256 = things.file
        for name in path[:-1]:
            part = getattr(part, name)
            part = part.add() if hasattr(part, "add") else part
        if path:
            setattr(part, path[-1], getattr(things, what))
            if owner and "owner" in part.DESCRIPTOR.fields_by_name:
                part.owner = owner
        if envelope is Command:
            message.id = uuid.uuid4().hex
        yield message


def answer(loom, message, things):
    """What the server says, without the ids that the caller sent."""
    link = loom._link
    try:
        if isinstance(message, Call):
            column = spark.call_column("model", message.call, [])
            with spark.our_errors():
                said = loom.spark.range(1).select(column).schema.json()
        else:
            said = str(Reply.FromString(link._execute(message, None, 200)))
    except Exception as error:
        assert isinstance(error, sl.SparkloomError) and "unexpected" not in str(error)
        said = f"{type(error).__name__}: {error}"
    for what in NAMING.values():
        said = said.replace(getattr(things, what), what)
    return said


def execute_request(message, user):
    request = proto.ExecutePlanRequest(session_id=str(uuid.uuid4()), user_context={"user_id": user})
    target = {
        Command: lambda: request.plan.command,
        Query: lambda: request.plan.root,
        Operator: lambda: request.plan.root,
        Call: lambda: request.plan.root.project.expressions.add(),
    }[type(message)]()
    target.extension.Pack(message)
    return request


def status_of(office, rpc, request, headers):
    with grpc.insecure_channel(f"127.0.0.1:{office.server.port}", [("grpc.enable_http_proxy", 0)]) as channel:
        call = getattr(proto.SparkConnectServiceStub(channel), rpc.name)
        try:
            reply = call(iter([request]) if rpc.client_streaming else request, metadata=headers, timeout=60)
            if rpc.server_streaming:
                list(reply)
        except grpc.RpcError as error:
            return error.code()
    return grpc.StatusCode.OK


def adas_files(office):
    files = contents_of(office.server.store / owner_folder("ada"))
    assert files
    return {file: hashlib.sha256(content).digest() for file, content in files.items()}


@pytest.fixture(scope="module")
def adas(office):
    ada, upload_id = office["ada"], uuid.uuid4().hex
    # It must be resumable and lie still, and a cancelled job's worker goes on writing for seconds.
    job = train(ada, name="confidential", optimizer=sl.SGD(lr=1e30), max_grad_norm=0)
    with pytest.raises(sl.TrainingError, match="NaN"):
        job.wait(timeout=300, progress=False)
    model = upload(ada, "confidential")
    ada._link.command(upload_chunk={"upload_id": upload_id, "file": 1, "data": b"half of a file"})
    for version in (upload(ada, "confidential"), model):
        version.set_alias("live")
    ada.create_function("adas_own", model)
    [file, *_] = ada._link.command(export_model={"model": {"id": model.id}}).files.files
    folder = tiny_encoder().as_uri()
    # Those of her earlier predictions are added up and deleted seconds later.
    until(lambda: not contents_of(office.server.store / owner_folder("ada") / "receipts"))
    return SimpleNamespace(
        job=job.id,
        model=model.id,
        name=model.name,
        function="adas_own",
        upload=upload_id,
        file=file.sha256,
        folder=folder,
    )


def nobodys(adas):
    return SimpleNamespace(**vars(adas) | {what: "a" + uuid.uuid4().hex[1:] for what in NAMING.values()})


@pytest.mark.parametrize("kind", KINDS)
def test_another_tenant_is_answered_as_if_it_did_not_exist(office, adas, kind):
    before, bob, unknown = adas_files(office), office["bob"], nobodys(adas)
    # An earlier probe may have left bob a chunk of his own, of another file, under the id of ada's upload.
    for things in (adas, unknown) if kind == "Query.upload" else ():
        bob._link.command(upload_chunk={"upload_id": things.upload, "data": b"{}"})
    for owner in (None, "ada") if list(naming_fields(KINDS[kind][1].message_type)) else (None,):
        for real, made_up in zip(
            probes(kind, adas, owner), probes(kind, unknown, "nobody" if owner else None), strict=True
        ):
            said = answer(bob, real, adas)
            assert "confidential" not in said
            if kind == "Query.models":
                assert 'id: "model"' not in said
            assert said.replace("'ada'", "'nobody'") == answer(bob, made_up, unknown)
    assert adas_files(office) == before


@pytest.fixture(scope="module")
def readers(office):
    return {tenant: office.member(tenant, "rita", "reader") for tenant in ("ada", "boss")}


@pytest.mark.parametrize("kind", KINDS)
def test_a_reader_of_the_team_or_of_the_admins_changes_nothing(office, adas, readers, kind):
    before = adas_files(office)
    is_refused = kind.startswith("Command.") and kind.removeprefix("Command.") not in READERS_MAY
    for reader in readers.values():
        for message in probes(kind, adas, "ada"):
            assert ("a reader changes nothing" in answer(reader, message, adas)) == is_refused
    # Opening a model leaves a copy, which no list shows.
    assert (
        (before.items() <= adas_files(office).items()) if "import" in kind else adas_files(office) == before
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_client_without_a_token_is_refused(office, adas, kind):
    before, [execute] = adas_files(office), [rpc for rpc in RPCS if rpc.name == "ExecutePlan"]
    for message in probes(kind, adas, "ada"):
        request = execute_request(message, "ada")
        assert status_of(office, execute, request, []) == grpc.StatusCode.UNAUTHENTICATED
        as_bob = [("authorization", f"Bearer {office.token('bob')}")]
        assert status_of(office, execute, request, as_bob) == grpc.StatusCode.PERMISSION_DENIED
    assert adas_files(office) == before


@pytest.mark.parametrize("rpc", RPCS, ids=lambda rpc: rpc.name)
def test_sparks_own_calls_are_bound_to_the_tenant(office, rpc):
    session = office["ada"].spark
    session.range(1).createTempView(rpc.name)
    as_bob = [("authorization", f"Bearer {office.token('bob')}")]
    for user in ("ada", "sparkloom-coordinator"):
        kind = message_factory.GetMessageClass(rpc.input_type)
        request = kind(session_id=session.session_id, user_context={"user_id": user})
        assert status_of(office, rpc, request, []) == grpc.StatusCode.UNAUTHENTICATED
        assert status_of(office, rpc, request, as_bob) == grpc.StatusCode.PERMISSION_DENIED
    assert session.catalog.dropTempView(rpc.name)


def test_the_same_messages_do_reach_things_for_their_owner(office, adas, idle_after):
    """Without this, a probe that was merely malformed would pass the tests above."""
    ada, unknown = office["ada"], nobodys(adas)
    for kind in REST:
        if kind == "Command.upload_chunk" or not list(naming_fields(KINDS[kind][1].message_type)):
            continue
        # Only a command that is still running has progress, and ada has none.
        if kind == "Query.progress":
            continue
        if kind == "Command.delete_job":
            ada.job(adas.job).cancel()
            until(lambda: ada.job(adas.job).status in ("cancelled", "failed"))
        for real, made_up in zip(probes(kind, adas), probes(kind, unknown), strict=True):
            # A plan reads the base model, but neither data nor a tokenizer.
            if kind == "Command.plan_training" and not real.plan_training.model.HasField("stored"):
                continue
            assert answer(ada, real, adas) != answer(ada, made_up, unknown), kind
