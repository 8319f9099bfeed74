from sparkloom_protos.v1 import cascades_pb2 as _cascades_pb2
from sparkloom_protos.v1 import chunks_pb2 as _chunks_pb2
from sparkloom_protos.v1 import comparisons_pb2 as _comparisons_pb2
from sparkloom_protos.v1 import endpoints_pb2 as _endpoints_pb2
from sparkloom_protos.v1 import inference_pb2 as _inference_pb2
from sparkloom_protos.v1 import jobs_pb2 as _jobs_pb2
from sparkloom_protos.v1 import mistakes_pb2 as _mistakes_pb2
from sparkloom_protos.v1 import models_pb2 as _models_pb2
from sparkloom_protos.v1 import production_pb2 as _production_pb2
from sparkloom_protos.v1 import search_pb2 as _search_pb2
from sparkloom_protos.v1 import training_pb2 as _training_pb2
from sparkloom_protos.v1 import usage_pb2 as _usage_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Peer(_message.Message):
    __slots__ = ("protocol_version", "release")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    release: str
    def __init__(self, protocol_version: _Optional[int] = ..., release: _Optional[str] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("client", "id", "train", "cancel_job", "resume_job", "delete_job", "import_model", "delete_model", "export_model", "upload_chunk", "finish_upload", "share_model", "check_cluster", "plan_training", "set_alias", "rollback", "drop_alias", "create_function", "drop_function", "score", "evaluate_dataset", "register_model", "open_endpoint", "compare", "promote", "cascade")
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    TRAIN_FIELD_NUMBER: _ClassVar[int]
    CANCEL_JOB_FIELD_NUMBER: _ClassVar[int]
    RESUME_JOB_FIELD_NUMBER: _ClassVar[int]
    DELETE_JOB_FIELD_NUMBER: _ClassVar[int]
    IMPORT_MODEL_FIELD_NUMBER: _ClassVar[int]
    DELETE_MODEL_FIELD_NUMBER: _ClassVar[int]
    EXPORT_MODEL_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_CHUNK_FIELD_NUMBER: _ClassVar[int]
    FINISH_UPLOAD_FIELD_NUMBER: _ClassVar[int]
    SHARE_MODEL_FIELD_NUMBER: _ClassVar[int]
    CHECK_CLUSTER_FIELD_NUMBER: _ClassVar[int]
    PLAN_TRAINING_FIELD_NUMBER: _ClassVar[int]
    SET_ALIAS_FIELD_NUMBER: _ClassVar[int]
    ROLLBACK_FIELD_NUMBER: _ClassVar[int]
    DROP_ALIAS_FIELD_NUMBER: _ClassVar[int]
    CREATE_FUNCTION_FIELD_NUMBER: _ClassVar[int]
    DROP_FUNCTION_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    EVALUATE_DATASET_FIELD_NUMBER: _ClassVar[int]
    REGISTER_MODEL_FIELD_NUMBER: _ClassVar[int]
    OPEN_ENDPOINT_FIELD_NUMBER: _ClassVar[int]
    COMPARE_FIELD_NUMBER: _ClassVar[int]
    PROMOTE_FIELD_NUMBER: _ClassVar[int]
    CASCADE_FIELD_NUMBER: _ClassVar[int]
    client: Peer
    id: str
    train: _training_pb2.Train
    cancel_job: _jobs_pb2.JobRef
    resume_job: _jobs_pb2.JobRef
    delete_job: _jobs_pb2.JobRef
    import_model: _models_pb2.ImportModel
    delete_model: _models_pb2.ModelRef
    export_model: _models_pb2.ExportModel
    upload_chunk: _models_pb2.UploadChunk
    finish_upload: _models_pb2.FinishUpload
    share_model: _models_pb2.ShareModel
    check_cluster: Nothing
    plan_training: _training_pb2.Train
    set_alias: _production_pb2.SetAlias
    rollback: _models_pb2.ModelName
    drop_alias: _models_pb2.ModelName
    create_function: _production_pb2.CreateFunction
    drop_function: _production_pb2.FunctionRef
    score: _production_pb2.Score
    evaluate_dataset: _inference_pb2.Evaluate
    register_model: _production_pb2.RegisterModel
    open_endpoint: _endpoints_pb2.OpenEndpoint
    compare: _comparisons_pb2.Compare
    promote: _comparisons_pb2.Promote
    cascade: _cascades_pb2.Cascade
    def __init__(self, client: _Optional[_Union[Peer, _Mapping]] = ..., id: _Optional[str] = ..., train: _Optional[_Union[_training_pb2.Train, _Mapping]] = ..., cancel_job: _Optional[_Union[_jobs_pb2.JobRef, _Mapping]] = ..., resume_job: _Optional[_Union[_jobs_pb2.JobRef, _Mapping]] = ..., delete_job: _Optional[_Union[_jobs_pb2.JobRef, _Mapping]] = ..., import_model: _Optional[_Union[_models_pb2.ImportModel, _Mapping]] = ..., delete_model: _Optional[_Union[_models_pb2.ModelRef, _Mapping]] = ..., export_model: _Optional[_Union[_models_pb2.ExportModel, _Mapping]] = ..., upload_chunk: _Optional[_Union[_models_pb2.UploadChunk, _Mapping]] = ..., finish_upload: _Optional[_Union[_models_pb2.FinishUpload, _Mapping]] = ..., share_model: _Optional[_Union[_models_pb2.ShareModel, _Mapping]] = ..., check_cluster: _Optional[_Union[Nothing, _Mapping]] = ..., plan_training: _Optional[_Union[_training_pb2.Train, _Mapping]] = ..., set_alias: _Optional[_Union[_production_pb2.SetAlias, _Mapping]] = ..., rollback: _Optional[_Union[_models_pb2.ModelName, _Mapping]] = ..., drop_alias: _Optional[_Union[_models_pb2.ModelName, _Mapping]] = ..., create_function: _Optional[_Union[_production_pb2.CreateFunction, _Mapping]] = ..., drop_function: _Optional[_Union[_production_pb2.FunctionRef, _Mapping]] = ..., score: _Optional[_Union[_production_pb2.Score, _Mapping]] = ..., evaluate_dataset: _Optional[_Union[_inference_pb2.Evaluate, _Mapping]] = ..., register_model: _Optional[_Union[_production_pb2.RegisterModel, _Mapping]] = ..., open_endpoint: _Optional[_Union[_endpoints_pb2.OpenEndpoint, _Mapping]] = ..., compare: _Optional[_Union[_comparisons_pb2.Compare, _Mapping]] = ..., promote: _Optional[_Union[_comparisons_pb2.Promote, _Mapping]] = ..., cascade: _Optional[_Union[_cascades_pb2.Cascade, _Mapping]] = ...) -> None: ...

class Query(_message.Message):
    __slots__ = ("client", "server", "outcome", "job", "jobs", "history", "model", "models", "read_file", "evaluate", "watch_job", "examples", "progress", "upload", "aliases", "functions", "log", "usage", "spread", "endpoints", "results", "storage", "cluster")
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    SERVER_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    READ_FILE_FIELD_NUMBER: _ClassVar[int]
    EVALUATE_FIELD_NUMBER: _ClassVar[int]
    WATCH_JOB_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    FUNCTIONS_FIELD_NUMBER: _ClassVar[int]
    LOG_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    SPREAD_FIELD_NUMBER: _ClassVar[int]
    ENDPOINTS_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    STORAGE_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    client: Peer
    server: Nothing
    outcome: CommandRef
    job: _jobs_pb2.JobRef
    jobs: _jobs_pb2.JobListing
    history: _jobs_pb2.JobRef
    model: _models_pb2.ModelName
    models: _models_pb2.ModelListing
    read_file: _models_pb2.ReadFile
    evaluate: _inference_pb2.Evaluate
    watch_job: _jobs_pb2.WatchJob
    examples: _jobs_pb2.JobRef
    progress: CommandRef
    upload: _models_pb2.UploadRef
    aliases: _production_pb2.AliasListing
    functions: _production_pb2.FunctionListing
    log: _jobs_pb2.ReadLog
    usage: _usage_pb2.UsageListing
    spread: _inference_pb2.SmallInput
    endpoints: Nothing
    results: _models_pb2.ModelRef
    storage: Nothing
    cluster: Nothing
    def __init__(self, client: _Optional[_Union[Peer, _Mapping]] = ..., server: _Optional[_Union[Nothing, _Mapping]] = ..., outcome: _Optional[_Union[CommandRef, _Mapping]] = ..., job: _Optional[_Union[_jobs_pb2.JobRef, _Mapping]] = ..., jobs: _Optional[_Union[_jobs_pb2.JobListing, _Mapping]] = ..., history: _Optional[_Union[_jobs_pb2.JobRef, _Mapping]] = ..., model: _Optional[_Union[_models_pb2.ModelName, _Mapping]] = ..., models: _Optional[_Union[_models_pb2.ModelListing, _Mapping]] = ..., read_file: _Optional[_Union[_models_pb2.ReadFile, _Mapping]] = ..., evaluate: _Optional[_Union[_inference_pb2.Evaluate, _Mapping]] = ..., watch_job: _Optional[_Union[_jobs_pb2.WatchJob, _Mapping]] = ..., examples: _Optional[_Union[_jobs_pb2.JobRef, _Mapping]] = ..., progress: _Optional[_Union[CommandRef, _Mapping]] = ..., upload: _Optional[_Union[_models_pb2.UploadRef, _Mapping]] = ..., aliases: _Optional[_Union[_production_pb2.AliasListing, _Mapping]] = ..., functions: _Optional[_Union[_production_pb2.FunctionListing, _Mapping]] = ..., log: _Optional[_Union[_jobs_pb2.ReadLog, _Mapping]] = ..., usage: _Optional[_Union[_usage_pb2.UsageListing, _Mapping]] = ..., spread: _Optional[_Union[_inference_pb2.SmallInput, _Mapping]] = ..., endpoints: _Optional[_Union[Nothing, _Mapping]] = ..., results: _Optional[_Union[_models_pb2.ModelRef, _Mapping]] = ..., storage: _Optional[_Union[Nothing, _Mapping]] = ..., cluster: _Optional[_Union[Nothing, _Mapping]] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("client", "call")
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    client: Peer
    call: _inference_pb2.ModelCall
    def __init__(self, client: _Optional[_Union[Peer, _Mapping]] = ..., call: _Optional[_Union[_inference_pb2.ModelCall, _Mapping]] = ...) -> None: ...

class Operator(_message.Message):
    __slots__ = ("client", "spread_rows", "nearest", "duplicates", "chunk_rows", "judge_labels", "failed_rows")
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    SPREAD_ROWS_FIELD_NUMBER: _ClassVar[int]
    NEAREST_FIELD_NUMBER: _ClassVar[int]
    DUPLICATES_FIELD_NUMBER: _ClassVar[int]
    CHUNK_ROWS_FIELD_NUMBER: _ClassVar[int]
    JUDGE_LABELS_FIELD_NUMBER: _ClassVar[int]
    FAILED_ROWS_FIELD_NUMBER: _ClassVar[int]
    client: Peer
    spread_rows: SpreadRows
    nearest: _search_pb2.Nearest
    duplicates: _search_pb2.Duplicates
    chunk_rows: _chunks_pb2.ChunkRows
    judge_labels: _mistakes_pb2.JudgeLabels
    failed_rows: _jobs_pb2.JobRef
    def __init__(self, client: _Optional[_Union[Peer, _Mapping]] = ..., spread_rows: _Optional[_Union[SpreadRows, _Mapping]] = ..., nearest: _Optional[_Union[_search_pb2.Nearest, _Mapping]] = ..., duplicates: _Optional[_Union[_search_pb2.Duplicates, _Mapping]] = ..., chunk_rows: _Optional[_Union[_chunks_pb2.ChunkRows, _Mapping]] = ..., judge_labels: _Optional[_Union[_mistakes_pb2.JudgeLabels, _Mapping]] = ..., failed_rows: _Optional[_Union[_jobs_pb2.JobRef, _Mapping]] = ...) -> None: ...

class SpreadRows(_message.Message):
    __slots__ = ("rows", "partitions")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    PARTITIONS_FIELD_NUMBER: _ClassVar[int]
    rows: _training_pb2.Table
    partitions: int
    def __init__(self, rows: _Optional[_Union[_training_pb2.Table, _Mapping]] = ..., partitions: _Optional[int] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("server", "job", "jobs", "history", "model", "models", "files", "chunk", "evaluation", "checks", "examples", "memory_plan", "progress", "chunks", "aliases", "functions", "log", "usage", "partitions", "endpoints", "comparison", "promotion", "results", "storage", "cluster")
    SERVER_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    CHECKS_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_PLAN_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    FUNCTIONS_FIELD_NUMBER: _ClassVar[int]
    LOG_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    PARTITIONS_FIELD_NUMBER: _ClassVar[int]
    ENDPOINTS_FIELD_NUMBER: _ClassVar[int]
    COMPARISON_FIELD_NUMBER: _ClassVar[int]
    PROMOTION_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    STORAGE_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    server: ServerInfo
    job: _jobs_pb2.JobInfo
    jobs: _jobs_pb2.JobList
    history: _jobs_pb2.History
    model: _models_pb2.ModelInfo
    models: _models_pb2.ModelList
    files: _models_pb2.FileList
    chunk: bytes
    evaluation: _inference_pb2.Evaluation
    checks: CheckList
    examples: _jobs_pb2.ExampleList
    memory_plan: _training_pb2.MemoryPlan
    progress: Progress
    chunks: _models_pb2.ChunkList
    aliases: _production_pb2.AliasList
    functions: _production_pb2.FunctionList
    log: _jobs_pb2.Log
    usage: _usage_pb2.UsageList
    partitions: int
    endpoints: _endpoints_pb2.EndpointList
    comparison: _comparisons_pb2.Comparison
    promotion: _comparisons_pb2.Promotion
    results: _comparisons_pb2.ResultList
    storage: _models_pb2.Storage
    cluster: _usage_pb2.ClusterInfo
    def __init__(self, server: _Optional[_Union[ServerInfo, _Mapping]] = ..., job: _Optional[_Union[_jobs_pb2.JobInfo, _Mapping]] = ..., jobs: _Optional[_Union[_jobs_pb2.JobList, _Mapping]] = ..., history: _Optional[_Union[_jobs_pb2.History, _Mapping]] = ..., model: _Optional[_Union[_models_pb2.ModelInfo, _Mapping]] = ..., models: _Optional[_Union[_models_pb2.ModelList, _Mapping]] = ..., files: _Optional[_Union[_models_pb2.FileList, _Mapping]] = ..., chunk: _Optional[bytes] = ..., evaluation: _Optional[_Union[_inference_pb2.Evaluation, _Mapping]] = ..., checks: _Optional[_Union[CheckList, _Mapping]] = ..., examples: _Optional[_Union[_jobs_pb2.ExampleList, _Mapping]] = ..., memory_plan: _Optional[_Union[_training_pb2.MemoryPlan, _Mapping]] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., chunks: _Optional[_Union[_models_pb2.ChunkList, _Mapping]] = ..., aliases: _Optional[_Union[_production_pb2.AliasList, _Mapping]] = ..., functions: _Optional[_Union[_production_pb2.FunctionList, _Mapping]] = ..., log: _Optional[_Union[_jobs_pb2.Log, _Mapping]] = ..., usage: _Optional[_Union[_usage_pb2.UsageList, _Mapping]] = ..., partitions: _Optional[int] = ..., endpoints: _Optional[_Union[_endpoints_pb2.EndpointList, _Mapping]] = ..., comparison: _Optional[_Union[_comparisons_pb2.Comparison, _Mapping]] = ..., promotion: _Optional[_Union[_comparisons_pb2.Promotion, _Mapping]] = ..., results: _Optional[_Union[_comparisons_pb2.ResultList, _Mapping]] = ..., storage: _Optional[_Union[_models_pb2.Storage, _Mapping]] = ..., cluster: _Optional[_Union[_usage_pb2.ClusterInfo, _Mapping]] = ...) -> None: ...

class Nothing(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CommandRef(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("activity", "done_bytes", "total_bytes")
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    DONE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    activity: str
    done_bytes: int
    total_bytes: int
    def __init__(self, activity: _Optional[str] = ..., done_bytes: _Optional[int] = ..., total_bytes: _Optional[int] = ...) -> None: ...

class ServerInfo(_message.Message):
    __slots__ = ("server", "slots", "dynamic_allocation", "spark_version", "java_version", "tenant", "admin", "authenticates", "person", "role", "confined")
    SERVER_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_ALLOCATION_FIELD_NUMBER: _ClassVar[int]
    SPARK_VERSION_FIELD_NUMBER: _ClassVar[int]
    JAVA_VERSION_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    ADMIN_FIELD_NUMBER: _ClassVar[int]
    AUTHENTICATES_FIELD_NUMBER: _ClassVar[int]
    PERSON_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    CONFINED_FIELD_NUMBER: _ClassVar[int]
    server: Peer
    slots: int
    dynamic_allocation: bool
    spark_version: str
    java_version: str
    tenant: str
    admin: bool
    authenticates: bool
    person: str
    role: str
    confined: bool
    def __init__(self, server: _Optional[_Union[Peer, _Mapping]] = ..., slots: _Optional[int] = ..., dynamic_allocation: bool = ..., spark_version: _Optional[str] = ..., java_version: _Optional[str] = ..., tenant: _Optional[str] = ..., admin: bool = ..., authenticates: bool = ..., person: _Optional[str] = ..., role: _Optional[str] = ..., confined: bool = ...) -> None: ...

class Check(_message.Message):
    __slots__ = ("name", "ok", "detail", "fix")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OK_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    FIX_FIELD_NUMBER: _ClassVar[int]
    name: str
    ok: bool
    detail: str
    fix: str
    def __init__(self, name: _Optional[str] = ..., ok: bool = ..., detail: _Optional[str] = ..., fix: _Optional[str] = ...) -> None: ...

class CheckList(_message.Message):
    __slots__ = ("checks",)
    CHECKS_FIELD_NUMBER: _ClassVar[int]
    checks: _containers.RepeatedCompositeFieldContainer[Check]
    def __init__(self, checks: _Optional[_Iterable[_Union[Check, _Mapping]]] = ...) -> None: ...
