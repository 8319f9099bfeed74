package org.apache.spark.sparkloom

import java.net.InetAddress
import java.nio.charset.StandardCharsets.UTF_8
import java.security.{MessageDigest, SecureRandom}
import java.util.HexFormat
import java.util.concurrent.ConcurrentHashMap
import java.util.concurrent.TimeUnit.SECONDS

import scala.jdk.CollectionConverters._

import org.apache.spark.{SparkConf, SparkEnv}
import org.apache.spark.connect.proto
import org.sparkproject.connect.grpc.Metadata
import org.sparkproject.connect.protobuf.Message

/** Who makes a call, and so which user_id its requests may carry. */
private sealed trait Identity {
  protected def userFor(claimed: String): String

  def bind(request: Message): Message =
    Option(request.getDescriptorForType.findFieldByName("user_context")).fold(request) { field =>
      val context = request.getField(field).asInstanceOf[proto.UserContext]
      val user = userFor(context.getUserId)
      if (user == context.getUserId) request
      else request.toBuilder.setField(field, context.toBuilder.setUserId(user).build()).build()
    }
}

/** It reads a caller's data in the caller's session, so it may be any user. */
private object OwnCoordinator extends Identity {
  protected def userFor(claimed: String): String = claimed
}

private object Unchecked extends Identity {
  protected def userFor(claimed: String): String =
    if (claimed != Identity.OwnUser) claimed
    else throw Coordinator.failure("NotAllowedError", s"The user_id $claimed is the server's own. Choose another.")
}

private case class Tenant(name: String) extends Identity {
  protected def userFor(claimed: String): String =
    if (claimed.isEmpty || claimed == name) name
    else {
      throw Coordinator.failure(
        "NotAllowedError",
        s"You are signed in as $name, and the call names another user. Put ;user_id=$name in the address.")
    }
}

private object Identity {
  val OwnUser = "sparkloom-coordinator"

  /** Made anew by each JVM, and given only to the coordinator, on its standard input. */
  val secret: String = {
    val bytes = new Array[Byte](32)
    new SecureRandom().nextBytes(bytes)
    HexFormat.of().formatHex(bytes)
  }

  private val Setting = "spark.sparkloom.authentication"
  private val Credentials = Seq("authorization", "x-sparkloom-tenant", "x-sparkloom-proxy-secret")
  // How long a revoked token may still be accepted.
  private val TrustNanos = SECONDS.toNanos(2)
  private val proven = new ConcurrentHashMap[Map[String, String], (Tenant, Long)]

  /** Stops a server that would be open by mistake, however it was started. */
  def requireSafe(conf: SparkConf): Unit = {
    if (!conf.get("spark.connect.grpc.interceptor.classes", "").contains(classOf[Gate].getName)) {
      throw new SparkloomException(s"Add ${classOf[Gate].getName} to spark.connect.grpc.interceptor.classes.")
    }
    val address = conf.getOption("spark.connect.grpc.binding.address")
    if (conf.get(Setting, "").isEmpty && !address.exists(InetAddress.getByName(_).isLoopbackAddress)) {
      throw new SparkloomException(s"The server would listen beyond loopback. Set $Setting to tokens, proxy or none.")
    }
  }

  def of(headers: Metadata): Identity = {
    // A header that is sent twice matches nothing.
    def header(name: String): String =
      Option(headers.getAll(Metadata.Key.of(name, Metadata.ASCII_STRING_MARSHALLER))).fold("")(_.asScala.mkString(","))

    if (MessageDigest.isEqual(header("x-sparkloom-coordinator").getBytes(UTF_8), secret.getBytes(UTF_8))) OwnCoordinator
    else if (Set("", "none")(SparkEnv.get.conf.get(Setting, ""))) Unchecked
    else tenantWith(Credentials.map(name => name -> header(name)).toMap)
  }

  private def tenantWith(credentials: Map[String, String]): Tenant = {
    val now = System.nanoTime()
    Option(proven.get(credentials)).collect { case (tenant, at) if now - at < TrustNanos => tenant }.getOrElse {
      proven.values.removeIf { case (_, at) => now - at >= TrustNanos }
      val tenant = Tenant(new String(Coordinator.ask("Authenticate", credentials), UTF_8))
      proven.put(credentials, (tenant, now))
      tenant
    }
  }
}
