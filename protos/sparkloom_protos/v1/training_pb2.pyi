from sparkloom_protos.v1 import models_pb2 as _models_pb2
from sparkloom_protos.v1 import tasks_pb2 as _tasks_pb2
from sparkloom_protos.v1 import user_code_pb2 as _user_code_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Train(_message.Message):
    __slots__ = ("model", "task", "name", "data", "data_of_job", "validation", "options", "model_options", "hooks")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    DATA_OF_JOB_FIELD_NUMBER: _ClassVar[int]
    VALIDATION_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    MODEL_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    HOOKS_FIELD_NUMBER: _ClassVar[int]
    model: _models_pb2.ModelSource
    task: _tasks_pb2.Task
    name: str
    data: Table
    data_of_job: str
    validation: Table
    options: TrainingOptions
    model_options: ModelOptions
    hooks: _user_code_pb2.Hooks
    def __init__(self, model: _Optional[_Union[_models_pb2.ModelSource, _Mapping]] = ..., task: _Optional[_Union[_tasks_pb2.Task, _Mapping]] = ..., name: _Optional[str] = ..., data: _Optional[_Union[Table, _Mapping]] = ..., data_of_job: _Optional[str] = ..., validation: _Optional[_Union[Table, _Mapping]] = ..., options: _Optional[_Union[TrainingOptions, _Mapping]] = ..., model_options: _Optional[_Union[ModelOptions, _Mapping]] = ..., hooks: _Optional[_Union[_user_code_pb2.Hooks, _Mapping]] = ...) -> None: ...

class MemoryPlan(_message.Message):
    __slots__ = ("peak_bytes", "available_bytes", "parts", "weights", "trained_weights", "precision", "workers", "shards", "batch_size", "example_tokens", "micro_batch_tokens", "gradient_checkpointing", "remedies", "inference_bytes")
    class PartsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    PEAK_BYTES_FIELD_NUMBER: _ClassVar[int]
    AVAILABLE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    TRAINED_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    EXAMPLE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MICRO_BATCH_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_CHECKPOINTING_FIELD_NUMBER: _ClassVar[int]
    REMEDIES_FIELD_NUMBER: _ClassVar[int]
    INFERENCE_BYTES_FIELD_NUMBER: _ClassVar[int]
    peak_bytes: int
    available_bytes: int
    parts: _containers.ScalarMap[str, int]
    weights: int
    trained_weights: int
    precision: str
    workers: int
    shards: int
    batch_size: int
    example_tokens: int
    micro_batch_tokens: int
    gradient_checkpointing: bool
    remedies: _containers.RepeatedScalarFieldContainer[str]
    inference_bytes: int
    def __init__(self, peak_bytes: _Optional[int] = ..., available_bytes: _Optional[int] = ..., parts: _Optional[_Mapping[str, int]] = ..., weights: _Optional[int] = ..., trained_weights: _Optional[int] = ..., precision: _Optional[str] = ..., workers: _Optional[int] = ..., shards: _Optional[int] = ..., batch_size: _Optional[int] = ..., example_tokens: _Optional[int] = ..., micro_batch_tokens: _Optional[int] = ..., gradient_checkpointing: bool = ..., remedies: _Optional[_Iterable[str]] = ..., inference_bytes: _Optional[int] = ...) -> None: ...

class Table(_message.Message):
    __slots__ = ("relation", "hub_dataset", "class_columns")
    RELATION_FIELD_NUMBER: _ClassVar[int]
    HUB_DATASET_FIELD_NUMBER: _ClassVar[int]
    CLASS_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    relation: bytes
    hub_dataset: HubDataset
    class_columns: _containers.RepeatedCompositeFieldContainer[ClassColumn]
    def __init__(self, relation: _Optional[bytes] = ..., hub_dataset: _Optional[_Union[HubDataset, _Mapping]] = ..., class_columns: _Optional[_Iterable[_Union[ClassColumn, _Mapping]]] = ...) -> None: ...

class ClassColumn(_message.Message):
    __slots__ = ("column", "class_names")
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    CLASS_NAMES_FIELD_NUMBER: _ClassVar[int]
    column: str
    class_names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, column: _Optional[str] = ..., class_names: _Optional[_Iterable[str]] = ...) -> None: ...

class HubDataset(_message.Message):
    __slots__ = ("name", "config", "split", "revision", "token")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    name: str
    config: str
    split: str
    revision: str
    token: str
    def __init__(self, name: _Optional[str] = ..., config: _Optional[str] = ..., split: _Optional[str] = ..., revision: _Optional[str] = ..., token: _Optional[str] = ...) -> None: ...

class TrainingOptions(_message.Message):
    __slots__ = ("epochs", "max_steps", "workers", "batch_size", "global_batch_size", "gradient_accumulation_steps", "seed", "validation_fraction", "optimizer", "strategy", "exchange", "warmup_steps", "lr_scheduler_type", "lr_scaling", "max_grad_norm", "gradient_checkpointing", "shuffle", "reshuffle", "group_by_length", "eval_steps", "save_steps", "save_total_limit", "early_stopping_patience", "metric_for_best_model", "greater_is_better", "load_best_model_at_end", "precision", "shards", "micro_batch_tokens")
    EPOCHS_FIELD_NUMBER: _ClassVar[int]
    MAX_STEPS_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_ACCUMULATION_STEPS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    VALIDATION_FRACTION_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    EXCHANGE_FIELD_NUMBER: _ClassVar[int]
    WARMUP_STEPS_FIELD_NUMBER: _ClassVar[int]
    LR_SCHEDULER_TYPE_FIELD_NUMBER: _ClassVar[int]
    LR_SCALING_FIELD_NUMBER: _ClassVar[int]
    MAX_GRAD_NORM_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_CHECKPOINTING_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    RESHUFFLE_FIELD_NUMBER: _ClassVar[int]
    GROUP_BY_LENGTH_FIELD_NUMBER: _ClassVar[int]
    EVAL_STEPS_FIELD_NUMBER: _ClassVar[int]
    SAVE_STEPS_FIELD_NUMBER: _ClassVar[int]
    SAVE_TOTAL_LIMIT_FIELD_NUMBER: _ClassVar[int]
    EARLY_STOPPING_PATIENCE_FIELD_NUMBER: _ClassVar[int]
    METRIC_FOR_BEST_MODEL_FIELD_NUMBER: _ClassVar[int]
    GREATER_IS_BETTER_FIELD_NUMBER: _ClassVar[int]
    LOAD_BEST_MODEL_AT_END_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    MICRO_BATCH_TOKENS_FIELD_NUMBER: _ClassVar[int]
    epochs: float
    max_steps: int
    workers: int
    batch_size: int
    global_batch_size: int
    gradient_accumulation_steps: int
    seed: int
    validation_fraction: float
    optimizer: Optimizer
    strategy: Strategy
    exchange: str
    warmup_steps: float
    lr_scheduler_type: str
    lr_scaling: str
    max_grad_norm: float
    gradient_checkpointing: bool
    shuffle: bool
    reshuffle: bool
    group_by_length: bool
    eval_steps: int
    save_steps: int
    save_total_limit: int
    early_stopping_patience: int
    metric_for_best_model: str
    greater_is_better: bool
    load_best_model_at_end: bool
    precision: str
    shards: int
    micro_batch_tokens: int
    def __init__(self, epochs: _Optional[float] = ..., max_steps: _Optional[int] = ..., workers: _Optional[int] = ..., batch_size: _Optional[int] = ..., global_batch_size: _Optional[int] = ..., gradient_accumulation_steps: _Optional[int] = ..., seed: _Optional[int] = ..., validation_fraction: _Optional[float] = ..., optimizer: _Optional[_Union[Optimizer, _Mapping]] = ..., strategy: _Optional[_Union[Strategy, _Mapping]] = ..., exchange: _Optional[str] = ..., warmup_steps: _Optional[float] = ..., lr_scheduler_type: _Optional[str] = ..., lr_scaling: _Optional[str] = ..., max_grad_norm: _Optional[float] = ..., gradient_checkpointing: bool = ..., shuffle: bool = ..., reshuffle: bool = ..., group_by_length: bool = ..., eval_steps: _Optional[int] = ..., save_steps: _Optional[int] = ..., save_total_limit: _Optional[int] = ..., early_stopping_patience: _Optional[int] = ..., metric_for_best_model: _Optional[str] = ..., greater_is_better: bool = ..., load_best_model_at_end: bool = ..., precision: _Optional[str] = ..., shards: _Optional[int] = ..., micro_batch_tokens: _Optional[int] = ...) -> None: ...

class ModelOptions(_message.Message):
    __slots__ = ("config_overrides", "tokenizer_options", "tokenizer", "from_scratch", "freeze", "lora", "teacher")
    CONFIG_OVERRIDES_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    FROM_SCRATCH_FIELD_NUMBER: _ClassVar[int]
    FREEZE_FIELD_NUMBER: _ClassVar[int]
    LORA_FIELD_NUMBER: _ClassVar[int]
    TEACHER_FIELD_NUMBER: _ClassVar[int]
    config_overrides: str
    tokenizer_options: str
    tokenizer: _models_pb2.ModelSource
    from_scratch: bool
    freeze: _containers.RepeatedScalarFieldContainer[str]
    lora: LoRA
    teacher: Teacher
    def __init__(self, config_overrides: _Optional[str] = ..., tokenizer_options: _Optional[str] = ..., tokenizer: _Optional[_Union[_models_pb2.ModelSource, _Mapping]] = ..., from_scratch: bool = ..., freeze: _Optional[_Iterable[str]] = ..., lora: _Optional[_Union[LoRA, _Mapping]] = ..., teacher: _Optional[_Union[Teacher, _Mapping]] = ...) -> None: ...

class Teacher(_message.Message):
    __slots__ = ("model", "options")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    model: _models_pb2.ModelRef
    options: bytes
    def __init__(self, model: _Optional[_Union[_models_pb2.ModelRef, _Mapping]] = ..., options: _Optional[bytes] = ...) -> None: ...

class LoRA(_message.Message):
    __slots__ = ("r", "lora_alpha", "lora_dropout", "target_modules", "modules_to_save", "freeze_a")
    R_FIELD_NUMBER: _ClassVar[int]
    LORA_ALPHA_FIELD_NUMBER: _ClassVar[int]
    LORA_DROPOUT_FIELD_NUMBER: _ClassVar[int]
    TARGET_MODULES_FIELD_NUMBER: _ClassVar[int]
    MODULES_TO_SAVE_FIELD_NUMBER: _ClassVar[int]
    FREEZE_A_FIELD_NUMBER: _ClassVar[int]
    r: int
    lora_alpha: float
    lora_dropout: float
    target_modules: _containers.RepeatedScalarFieldContainer[str]
    modules_to_save: _containers.RepeatedScalarFieldContainer[str]
    freeze_a: bool
    def __init__(self, r: _Optional[int] = ..., lora_alpha: _Optional[float] = ..., lora_dropout: _Optional[float] = ..., target_modules: _Optional[_Iterable[str]] = ..., modules_to_save: _Optional[_Iterable[str]] = ..., freeze_a: bool = ...) -> None: ...

class Optimizer(_message.Message):
    __slots__ = ("adamw", "adam", "sgd", "adafactor")
    ADAMW_FIELD_NUMBER: _ClassVar[int]
    ADAM_FIELD_NUMBER: _ClassVar[int]
    SGD_FIELD_NUMBER: _ClassVar[int]
    ADAFACTOR_FIELD_NUMBER: _ClassVar[int]
    adamw: Adam
    adam: Adam
    sgd: SGD
    adafactor: Adafactor
    def __init__(self, adamw: _Optional[_Union[Adam, _Mapping]] = ..., adam: _Optional[_Union[Adam, _Mapping]] = ..., sgd: _Optional[_Union[SGD, _Mapping]] = ..., adafactor: _Optional[_Union[Adafactor, _Mapping]] = ...) -> None: ...

class Adam(_message.Message):
    __slots__ = ("lr", "weight_decay", "betas", "eps")
    LR_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    BETAS_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    lr: float
    weight_decay: float
    betas: _containers.RepeatedScalarFieldContainer[float]
    eps: float
    def __init__(self, lr: _Optional[float] = ..., weight_decay: _Optional[float] = ..., betas: _Optional[_Iterable[float]] = ..., eps: _Optional[float] = ...) -> None: ...

class SGD(_message.Message):
    __slots__ = ("lr", "weight_decay", "momentum", "nesterov")
    LR_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    NESTEROV_FIELD_NUMBER: _ClassVar[int]
    lr: float
    weight_decay: float
    momentum: float
    nesterov: bool
    def __init__(self, lr: _Optional[float] = ..., weight_decay: _Optional[float] = ..., momentum: _Optional[float] = ..., nesterov: bool = ...) -> None: ...

class Adafactor(_message.Message):
    __slots__ = ("lr", "weight_decay")
    LR_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    lr: float
    weight_decay: float
    def __init__(self, lr: _Optional[float] = ..., weight_decay: _Optional[float] = ...) -> None: ...

class Strategy(_message.Message):
    __slots__ = ("fedavg", "fedadam", "diloco", "allreduce")
    FEDAVG_FIELD_NUMBER: _ClassVar[int]
    FEDADAM_FIELD_NUMBER: _ClassVar[int]
    DILOCO_FIELD_NUMBER: _ClassVar[int]
    ALLREDUCE_FIELD_NUMBER: _ClassVar[int]
    fedavg: FedAvg
    fedadam: FedAdam
    diloco: DiLoCo
    allreduce: AllReduce
    def __init__(self, fedavg: _Optional[_Union[FedAvg, _Mapping]] = ..., fedadam: _Optional[_Union[FedAdam, _Mapping]] = ..., diloco: _Optional[_Union[DiLoCo, _Mapping]] = ..., allreduce: _Optional[_Union[AllReduce, _Mapping]] = ...) -> None: ...

class FedAvg(_message.Message):
    __slots__ = ("sync_every", "compression", "lr_factor")
    SYNC_EVERY_FIELD_NUMBER: _ClassVar[int]
    COMPRESSION_FIELD_NUMBER: _ClassVar[int]
    LR_FACTOR_FIELD_NUMBER: _ClassVar[int]
    sync_every: int
    compression: str
    lr_factor: float
    def __init__(self, sync_every: _Optional[int] = ..., compression: _Optional[str] = ..., lr_factor: _Optional[float] = ...) -> None: ...

class FedAdam(_message.Message):
    __slots__ = ("sync_every", "compression", "outer_lr", "betas", "tau")
    SYNC_EVERY_FIELD_NUMBER: _ClassVar[int]
    COMPRESSION_FIELD_NUMBER: _ClassVar[int]
    OUTER_LR_FIELD_NUMBER: _ClassVar[int]
    BETAS_FIELD_NUMBER: _ClassVar[int]
    TAU_FIELD_NUMBER: _ClassVar[int]
    sync_every: int
    compression: str
    outer_lr: float
    betas: _containers.RepeatedScalarFieldContainer[float]
    tau: float
    def __init__(self, sync_every: _Optional[int] = ..., compression: _Optional[str] = ..., outer_lr: _Optional[float] = ..., betas: _Optional[_Iterable[float]] = ..., tau: _Optional[float] = ...) -> None: ...

class DiLoCo(_message.Message):
    __slots__ = ("sync_every", "compression", "outer_lr", "outer_momentum")
    SYNC_EVERY_FIELD_NUMBER: _ClassVar[int]
    COMPRESSION_FIELD_NUMBER: _ClassVar[int]
    OUTER_LR_FIELD_NUMBER: _ClassVar[int]
    OUTER_MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    sync_every: int
    compression: str
    outer_lr: float
    outer_momentum: float
    def __init__(self, sync_every: _Optional[int] = ..., compression: _Optional[str] = ..., outer_lr: _Optional[float] = ..., outer_momentum: _Optional[float] = ...) -> None: ...

class AllReduce(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
