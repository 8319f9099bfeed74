// In Spark's package, since the slot count is not public.
package org.apache.spark.sparkloom

import java.nio.charset.StandardCharsets.UTF_8
import java.util.Optional

import org.apache.spark.connect.proto
import org.apache.spark.sql.catalyst.expressions.Expression
import org.apache.spark.sql.catalyst.plans.logical.LogicalPlan
import org.apache.spark.sql.connect.planner.SparkConnectPlanner
import org.apache.spark.sql.connect.plugin.{CommandPlugin, ExpressionPlugin, RelationPlugin}
import org.apache.spark.sql.connect.service.SessionHolder
import org.sparkproject.connect.protobuf.{Any => AnyMessage, CodedInputStream}

/** The three entry points only recognise an envelope, hand it to the coordinator, or decline. */
private object Envelope {
  private val RecursionLimit = 1024

  def is(any: AnyMessage, name: String): Boolean = any.getTypeUrl.endsWith(s"/sparkloom.v1.$name")

  def open(message: Array[Byte], name: String): Option[Array[Byte]] = {
    val any = AnyMessage.parseFrom(message)
    Option.when(is(any, name))(any.getValue.toByteArray)
  }

  def forward(message: Array[Byte], name: String, planner: SparkConnectPlanner): Option[Array[Byte]] =
    open(message, name).map(send(name, _, planner.sessionHolder))

  def send(name: String, payload: Array[Byte], caller: SessionHolder): Array[Byte] =
    try Coordinator.call(name, about(caller), payload)
    finally if (name == "Command") Functions.forget()

  def about(caller: SessionHolder): Map[String, String] = {
    val opener = Tenant.of(caller.session).fold(Map.empty[String, String])(_.caller(caller.sessionId))
    opener ++ Map("user" -> caller.userId, "session" -> caller.sessionId)
  }

  /** Plans nest deeper than protobuf allows by default. */
  def deep(bytes: Array[Byte]): CodedInputStream = {
    val stream = CodedInputStream.newInstance(bytes)
    stream.setRecursionLimit(RecursionLimit)
    stream
  }
}

class Commands extends CommandPlugin {
  override def process(message: Array[Byte], planner: SparkConnectPlanner): Boolean =
    Envelope.forward(message, "Command", planner).isDefined
}

class Relations extends RelationPlugin {
  // "StockRelation" holds a client's plan as bytes, so that the coordinator builds on it unparsed.
  override def transform(message: Array[Byte], planner: SparkConnectPlanner): Optional[LogicalPlan] = {
    val stock = Envelope
      .open(message, "StockRelation")
      .orElse(Envelope.open(message, "LabelledRelation").map(takeLabel(_, planner)))
      .orElse(Envelope.forward(message, "Query", planner))
      .orElse(Envelope.forward(message, "Operator", planner))
    Optional.ofNullable(stock.map(bytes => planner.transformRelation(proto.Relation.parseFrom(Envelope.deep(bytes)))).orNull)
  }

  // One line of text for the Spark UI, and then a stock relation.
  private def takeLabel(payload: Array[Byte], planner: SparkConnectPlanner): Array[Byte] = {
    val (label, relation) = payload.splitAt(payload.indexOf('\n'.toByte) + 1)
    Workload.label(new String(label, UTF_8).trim, planner.sessionHolder)
    relation
  }
}

class Expressions extends ExpressionPlugin {
  override def transform(message: Array[Byte], planner: SparkConnectPlanner): Optional[Expression] = {
    val stock = Envelope.forward(message, "Call", planner)
    Optional.ofNullable(stock.map(bytes => planner.transformExpression(proto.Expression.parseFrom(Envelope.deep(bytes)))).orNull)
  }
}
