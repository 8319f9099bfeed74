package org.apache.spark.sparkloom

import java.nio.ByteBuffer
import java.nio.charset.StandardCharsets.UTF_8
import java.util.concurrent.ConcurrentHashMap
import java.util.concurrent.atomic.AtomicLong

import scala.util.Try
import scala.util.control.NonFatal

import org.apache.spark.connect.proto
import org.apache.spark.sql.connect.service.{SessionHolder, SparkConnectService}
import org.sparkproject.connect.google_protos.rpc
import org.sparkproject.connect.grpc.{Metadata, ServerCall, ServerCallHandler, ServerInterceptor, Status}
import org.sparkproject.connect.grpc.ForwardingServerCallListener.SimpleForwardingServerCallListener
import org.sparkproject.connect.grpc.protobuf.StatusProto
import org.sparkproject.connect.protobuf.{Any => AnyMessage, Message}

/** Every Connect call passes here, Spark's own too, and goes on only as the tenant that it proves to be. */
class Gate extends ServerInterceptor {
  override def interceptCall[Request, Response](
      call: ServerCall[Request, Response],
      headers: Metadata,
      next: ServerCallHandler[Request, Response]): ServerCall.Listener[Request] =
    try {
      val identity = Identity.of(headers)
      new GatedCall(call, identity, next.startCall(call, headers))
    } catch {
      case error: SparkloomException =>
        Gate.fail(call, Status.UNAUTHENTICATED, error)
        new ServerCall.Listener[Request] {}
    }
}

private object Gate {
  // The message travels in a header, and clients drop large ones.
  private val LongestMessage = 2048

  val calls = new AtomicLong
  /** The methods, and the requests, of which the coordinator has said that they would always pass. */
  val passed: java.util.Set[Any] = ConcurrentHashMap.newKeySet()
  val MostPassed = 10000

  def fail(call: ServerCall[_, _], ifRefused: Status, error: Throwable): Unit = {
    val text = String.valueOf(error.getMessage)
    val code = (if (text.startsWith("[sparkloom:NotAllowedError]")) ifRefused else Status.INTERNAL).getCode
    // In the form of Spark's own errors, which a stock client shows as plain text.
    val info = rpc.ErrorInfo.newBuilder().setReason(error.getClass.getSimpleName).setDomain("sparkloom").build()
    val message = new String(text.getBytes(UTF_8).take(LongestMessage), UTF_8)
    val status = rpc.Status.newBuilder().setCode(code.value).setMessage(message).addDetails(AnyMessage.pack(info))
    val failure = StatusProto.toStatusRuntimeException(status.build())
    call.close(failure.getStatus, failure.getTrailers)
  }
}

private class GatedCall[Request, Response](
    call: ServerCall[Request, Response],
    identity: Identity,
    spark: ServerCall.Listener[Request])
    extends SimpleForwardingServerCallListener[Request](spark) {

  private val callId = Gate.calls.incrementAndGet()
  private var refused = false
  private var direct: Option[proto.ExecutePlanRequest] = None

  override def onMessage(message: Request): Unit = if (!refused) {
    try checked(identity.bind(message.asInstanceOf[Message])) match {
      case sent: proto.ExecutePlanRequest =>
        refuseCallback(sent.getPlan.getCommand)
        val request = prepared(sent, sent.getUserContext, sent.getSessionId)
        if (Direct.applies(request)) direct = Some(request) else execute(request)
      case sent: proto.AnalyzePlanRequest =>
        spark.onMessage(prepared(sent, sent.getUserContext, sent.getSessionId).asInstanceOf[Request])
      case other => spark.onMessage(other.asInstanceOf[Request])
    } catch {
      case error: SparkloomException =>
        refused = true
        Gate.fail(call, Status.PERMISSION_DENIED, error)
    }
  }

  override def onHalfClose(): Unit = if (!refused) direct.fold(spark.onHalfClose())(answer)

  // Spark's worker for it would call the server back without credentials, and fail with no word of why.
  private def refuseCallback(command: proto.Command): Unit =
    if (identity.isInstanceOf[Tenant] && command.getWriteStreamOperationStart.getForeachBatch.hasPythonFunction) {
      throw Coordinator.failure(
        "NotAllowedError",
        "Python's foreachBatch cannot run on a server that authenticates its users. Use writeStream.foreach " +
          "for your own code, or write the stream to a table or to files.")
    }

  private def checked(request: Message): Message = {
    val method = call.getMethodDescriptor.getBareMethodName
    identity match {
      case tenant: Tenant if tenant.confined && !Gate.passed.contains(method) =>
        val bytes = request.toByteArray
        val same = (tenant, method, ByteBuffer.wrap(bytes))
        if (!Gate.passed.contains(same)) {
          if (Gate.passed.size > Gate.MostPassed) Gate.passed.clear()
          val payload = s"$method $callId\n".getBytes(UTF_8) ++ bytes
          new String(Coordinator.call("CheckRequest", tenant.caller(""), payload), UTF_8) match {
            case "method" => Gate.passed.add(method)
            case "request" => Gate.passed.add(same)
            case _ =>
          }
        }
      case _ =>
    }
    request
  }

  /** If the session cannot be had, Spark's own handler says why. */
  private def prepared[Plan <: Message](request: Plan, user: proto.UserContext, sessionId: String): Plan =
    Try(SparkConnectService.getOrCreateIsolatedSession(user.getUserId, sessionId, None)).toOption match {
      case Some(holder) =>
        identity.enter(holder)
        // Also in a session that the coordinator has opened in a tenant's name.
        Confinement.of(holder.session).foreach(_.install(holder.session))
        if (identity == OwnCoordinator) request
        else {
          InputFiles.install(holder)
          Functions.prepare(request, holder)
        }
      case None => request
    }

  private def execute(request: proto.ExecutePlanRequest): Unit = {
    Try(sessionOf(request)).foreach { session =>
      Workload.choosePool(session, forced = identity.isInstanceOf[Tenant])
      Daemons.watch(session)
    }
    spark.onMessage(request.asInstanceOf[Request])
  }

  private def answer(request: proto.ExecutePlanRequest): Unit =
    try Direct.answer(request, sessionOf(request)) match {
      case Some(response) =>
        call.sendHeaders(new Metadata)
        call.sendMessage(response.asInstanceOf[Response])
        call.close(Status.OK, new Metadata)
      case None =>
        execute(request)
        spark.onHalfClose()
    } catch {
      case NonFatal(error) => Gate.fail(call, Status.PERMISSION_DENIED, error)
    }

  private def sessionOf(request: proto.ExecutePlanRequest): SessionHolder =
    SparkConnectService.getOrCreateIsolatedSession(request.getUserContext.getUserId, request.getSessionId, None)
}

/**
 * Answers a plan that is only an envelope without starting a Spark execution. Polls would otherwise cost a
 * thread and a query plan each, and push real work out of the Spark UI. Spark 4.3 also races with itself when
 * an execution that cannot be reattached fails, and logs STREAM_LIFECYCLE_ALREADY_COMPLETED.
 */
private object Direct {
  def applies(request: proto.ExecutePlanRequest): Boolean =
    request.getRequestOptionsCount == 0 && envelope(request.getPlan).nonEmpty

  /** None if the answer takes tasks to compute. */
  def answer(request: proto.ExecutePlanRequest, caller: SessionHolder): Option[proto.ExecutePlanResponse] = {
    val (name, payload) = envelope(request.getPlan).get
    val reply = proto.Relation.parseFrom(Envelope.deep(Envelope.send(name, payload.toByteArray, caller)))
    Option.when(reply.hasLocalRelation) {
      proto.ExecutePlanResponse
        .newBuilder()
        .setSessionId(caller.sessionId)
        .setServerSideSessionId(caller.serverSessionId)
        .setArrowBatch(
          proto.ExecutePlanResponse.ArrowBatch.newBuilder().setRowCount(1).setData(reply.getLocalRelation.getData))
        .build()
    }
  }

  private def envelope(plan: proto.Plan) =
    Seq("Command" -> plan.getCommand.getExtension, "Query" -> plan.getRoot.getExtension).collectFirst {
      case (name, any) if Envelope.is(any, name) => (name, any.getValue)
    }
}
