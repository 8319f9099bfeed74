package org.apache.spark.sparkloom

import java.nio.charset.StandardCharsets.UTF_8

import org.json4s.DefaultFormats
import org.json4s.jackson.Serialization

import org.apache.spark.sql.SparkSession

/** What a confined tenant's SQL may do. The shim finds out what it asks for, and the coordinator decides. */
private case class Confinement(tenant: Tenant) {
  /** Called before each of the session's requests. */
  def install(session: SparkSession): Unit = ()

  /** Throws the coordinator's refusal. The questions are those of confinement/questions.py. */
  def ask(question: String, arguments: Any*): String = {
    val payload = Serialization.write(question +: arguments)(DefaultFormats).getBytes(UTF_8)
    new String(Coordinator.call("Confine", tenant.caller(""), payload), UTF_8)
  }
}

private object Confinement {
  def of(session: SparkSession): Option[Confinement] = Tenant.of(session).filter(_.confined).map(Confinement(_))
}
