"""Every Connect call passes here, and goes on only as the tenant that it proves to be."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status
from pyspark.sql.connect import proto

from sparkloom_protos.errors import NotAllowedError, PlanError, SparkloomError, to_wire
from sparkloom_server.config import Config
from sparkloom_server.coordinator.failures import unexpected
from sparkloom_server.coordinator.spark.wire import last, merged, opened
from sparkloom_server.coordinator.tenancy.identity import Answer, Caller
from sparkloom_server.gateway.calls import Recovery
from sparkloom_server.gateway.footers import Footers
from sparkloom_server.gateway.functions import Functions
from sparkloom_server.gateway.identity import CallerFor, Identify
from sparkloom_server.gateway.rewriting import Rewriter
from sparkloom_server.gateway.sessions import CallerSessions
from sparkloom_server.gateway.upstream import Upstream
from sparkloom_server.gateway.workload import Workload
from sparkloom_server.tokens import OWN_USER

_SERVICE = proto.ExecutePlanRequest.DESCRIPTOR.file.services_by_name["SparkConnectService"]
# The message travels in a header, and clients drop large ones.
_LONGEST_MESSAGE = 2048
# gRPC's time remaining for a call without a deadline overflows when it is passed on.
_LONGEST_DEADLINE = 10**8


@dataclass(frozen=True)
class Proxy:
    upstream: Upstream
    answer: Answer
    sessions: CallerSessions
    workload: Workload
    footers: Footers
    config: Config
    functions: Functions
    # Otherwise it serves the coordinator, whose plans hold our own UDFs and are not checked.
    for_clients: bool = True

    def handler(self, identify: Identify) -> grpc.GenericRpcHandler:
        # As streams of bytes, so that nothing is parsed, or even read, before the caller is known.
        methods = {
            method.name: grpc.stream_stream_rpc_method_handler(partial(self._serve, identify, method))
            for method in _SERVICE.methods
        }
        return grpc.method_handlers_generic_handler(_SERVICE.full_name, methods)

    def _serve(
        self, identify: Identify, method: MethodDescriptor, requests: Iterator[bytes], context: Any
    ) -> Iterator[bytes]:
        refused = grpc.StatusCode.UNAUTHENTICATED
        try:
            caller_for = identify(context.invocation_metadata())
            refused = grpc.StatusCode.PERMISSION_DENIED
            self.workload.note_activity()
            yield from self._responses(method, caller_for, requests, context)
        except grpc.RpcError as error:
            # Any other is the client hanging up.
            if isinstance(error, grpc.Call):
                self._pass_on(error, context)
        except DecodeError:
            _fail(context, PlanError("The request is not a valid message."), refused)
        except Exception as error:
            _fail(context, error if isinstance(error, SparkloomError) else unexpected(error), refused)

    def _responses(
        self, method: MethodDescriptor, caller_for: CallerFor, requests: Iterator[bytes], context: Any
    ) -> Iterator[bytes]:
        admit = partial(self._admit, method, caller_for, uuid.uuid4().hex)
        caller, request = admit(next(requests, b""))
        first, has_plan = request.SerializeToString(), method.name in ("ExecutePlan", "AnalyzePlan")
        if self.for_clients and has_plan and (changed := self.functions.prepare(caller, method.name, first)):
            first, request = changed, opened(method.input_type, changed)
        # The coordinator reads a caller's DataFrames too.
        reads_for_tenant = caller.user != OWN_USER and caller.is_confined(self.config)
        rewriter = Rewriter(
            lambda name, payload: self.answer(name, caller, payload),
            partial(self.footers.with_schema, caller) if reads_for_tenant else None,
        )
        if method.name == "ExecutePlan":
            server_id = self.sessions.touch(caller)
            if reply := rewriter.reply_to(merged(request.plan)):
                relation = opened(proto.Relation.DESCRIPTOR, reply)
                # A poll should not cost the upstream an execution. One that can be reattached needs it.
                if relation.local_relation and not request.request_options:
                    yield _one_row(caller, server_id, merged(relation.local_relation))
                    return
                plan = opened(proto.Plan.DESCRIPTOR, b"")
                plan.root.append(reply)
                request.plan[:] = [plan.SerializeToString()]
                first = request.SerializeToString()
        elif method.name == "ReleaseSession":
            self.sessions.forget(caller)
        if has_plan:
            first = rewriter.rewrite(method.input_type, first)
        # Only artifacts come in several requests.
        rest = (admit(data)[1].SerializeToString() for data in requests)
        sent = chain([first], rest if method.client_streaming else ())
        responses = self._forward(method, sent, _recovery(method, request), context)
        if method.output_type.name == "ExecutePlanResponse":
            yield from self.workload.watching(responses, admitted=caller.user == OWN_USER)
        else:
            yield from map(self.upstream.masked, responses)

    def _admit(
        self, method: MethodDescriptor, caller_for: CallerFor, call_id: str, data: bytes
    ) -> tuple[Caller, Any]:
        caller, request = _bind(method, caller_for, data)
        if self.for_clients and caller.is_confined(self.config):
            check_request(self.answer, caller, method.name, data, call_id)
        return caller, request

    def _forward(
        self, method: MethodDescriptor, requests: Iterator[bytes], recovery: Recovery, context: Any
    ) -> Iterator[bytes]:
        seconds, refusals = context.time_remaining(), list[SparkloomError]()

        def sent() -> Iterator[bytes]:
            # gRPC cancels the call, and keeps the reason to itself.
            try:
                yield from requests
            except SparkloomError as refusal:
                refusals.append(refusal)
                raise

        call = self.upstream.call(
            f"/{_SERVICE.full_name}/{method.name}",
            sent(),
            context.invocation_metadata(),
            seconds if seconds < _LONGEST_DEADLINE else None,
            recovery,
        )
        if not context.add_callback(call.cancel):
            call.cancel()
        try:
            for number, response in enumerate(call):
                # Without a response before them, a failure's headers are all in its trailer.
                if not number and (headers := self.upstream.masked_headers(call.headers)):
                    context.send_initial_metadata(headers)
                yield response
        except grpc.RpcError as error:
            raise next(iter(refusals), error) from None
        context.set_trailing_metadata(self.upstream.masked_headers(call.trailers))

    def _pass_on(self, error: grpc.RpcError, context: Any) -> None:
        if refusal := self.upstream.refusal(error):
            _fail(context, refusal, grpc.StatusCode.INTERNAL)
        context.set_trailing_metadata(self.upstream.masked_headers(error.trailing_metadata()))
        context.abort(error.code(), self.upstream.masked(error.details() or ""))


def check_request(answer: Answer, caller: Caller, method: str, request: bytes, call_id: str = "-") -> None:
    answer("CheckRequest", caller, f"{method} {call_id}\n".encode() + request)


def _bind(method: MethodDescriptor, caller_for: CallerFor, data: bytes) -> tuple[Caller, Any]:
    request = opened(method.input_type, data)
    user = proto.UserContext.FromString(merged(request.user_context))
    caller = caller_for(user.user_id, last(request.session_id).decode(errors="replace"))
    user.user_id = caller.user
    request.user_context[:] = [user.SerializeToString()]
    return caller, request


def _recovery(method: MethodDescriptor, request: Any) -> Recovery:
    if method.name != "ExecutePlan":
        return Recovery.REATTACH if method.name == "ReattachExecute" else Recovery.RESEND
    options = map(proto.ExecutePlanRequest.RequestOption.FromString, request.request_options)
    if any(option.reattach_options.reattachable for option in options):
        return Recovery.REATTACH
    return Recovery.RESEND if opened(proto.Plan.DESCRIPTOR, merged(request.plan)).root else Recovery.NONE


def _one_row(caller: Caller, server_id: str, local_relation: bytes) -> bytes:
    response = proto.ExecutePlanResponse(session_id=caller.session, server_side_session_id=server_id)
    response.arrow_batch.row_count = 1
    response.arrow_batch.data = proto.LocalRelation.FromString(local_relation).data
    return response.SerializeToString()


def _fail(context: Any, error: SparkloomError, if_refused: grpc.StatusCode) -> None:
    """In the form of Spark's own errors, which a stock client shows as plain text."""
    code = if_refused if isinstance(error, NotAllowedError) else grpc.StatusCode.INTERNAL
    text = to_wire(error).encode(errors="replace")[:_LONGEST_MESSAGE].decode(errors="ignore")
    status = status_pb2.Status(code=code.value[0], message=text)
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=type(error).__name__, domain="sparkloom"))
    context.abort_with_status(rpc_status.to_status(status))
