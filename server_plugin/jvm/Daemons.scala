package org.apache.spark.sparkloom

import java.util.concurrent.ConcurrentHashMap

import scala.collection.mutable
import scala.util.Try

import org.apache.spark.SparkEnv
import org.apache.spark.api.python.PythonWorkerFactory
import org.apache.spark.sql.connect.service.SessionHolder

/**
 * Spark starts a Python daemon for each session that runs Python, and keeps it for as long as the JVM lives.
 * With a local master they are on the driver, where each client would cost another process for good.
 */
private object Daemons {
  private val idsOnServer = new ConcurrentHashMap[(String, String), String]

  def watch(session: SessionHolder): Unit =
    idsOnServer.putIfAbsent((session.userId, session.sessionId), session.serverSessionId)

  // Spark has no call for this. Should its field change, daemons are only kept as before.
  def stop(user: String, sessionId: String): Unit = Option(idsOnServer.remove((user, sessionId))).foreach { id =>
    Try {
      val (env, field) = (SparkEnv.get, classOf[SparkEnv].getDeclaredField("pythonWorkers"))
      field.setAccessible(true)
      val factories = field.get(env).asInstanceOf[mutable.Map[Product, PythonWorkerFactory]]
      val ended = env.synchronized(factories.keys.filter(belongsTo(_, id)).toList.flatMap(factories.remove))
      ended.foreach(_.stop())
    }
  }

  private def belongsTo(key: Product, id: String): Boolean = key.productIterator.exists {
    case variables: Map[_, _] => variables.exists(_ == ("SPARK_JOB_ARTIFACT_UUID" -> id))
    case _ => false
  }
}
