package org.apache.spark.sparkloom

import java.net.InetAddress
import java.nio.charset.StandardCharsets.UTF_8
import java.security.{MessageDigest, SecureRandom}
import java.util.HexFormat
import java.util.concurrent.ConcurrentHashMap
import java.util.concurrent.TimeUnit.SECONDS

import scala.jdk.CollectionConverters._

import org.json4s.{DefaultFormats, Formats, jvalue2extractable, jvalue2monadic}
import org.json4s.jackson.{JsonMethods, Serialization}

import org.apache.spark.{SparkConf, SparkEnv}
import org.apache.spark.connect.proto
import org.apache.spark.sql.SparkSession
import org.apache.spark.sql.connect.service.SessionHolder
import org.sparkproject.connect.grpc.Metadata
import org.sparkproject.connect.protobuf.Message

/** Who makes a call, and so which user_id its requests may carry. */
private sealed trait Identity {
  protected def userFor(claimed: String): String

  /** Called before a plan runs in the session. */
  def enter(holder: SessionHolder): Unit = ()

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

  // A session that is made anew, in place of the caller's, would confine nobody.
  override def enter(holder: SessionHolder): Unit =
    if (Identity.isRequired && holder.userId != Identity.OwnUser && Tenant.of(holder.session).isEmpty) {
      throw Coordinator.failure("UnreachableError", "The Spark session has ended. Connect again.")
    }
}

private object Unchecked extends Identity {
  protected def userFor(claimed: String): String =
    if (claimed != Identity.OwnUser) claimed
    else throw Coordinator.failure("NotAllowedError", s"The user_id $claimed is the server's own. Choose another.")
}

private case class Tenant(name: String, person: String, role: String, confined: Boolean) extends Identity {
  def caller(sessionId: String): Map[String, String] =
    Map("user" -> name, "session" -> sessionId, "person" -> person, "role" -> role)

  override def enter(holder: SessionHolder): Unit = Tenant.mark(holder.session, this)

  protected def userFor(claimed: String): String =
    if (claimed.isEmpty || claimed == name) name
    else {
      throw Coordinator.failure(
        "NotAllowedError",
        s"You are signed in as $name, and the call names another user. Put ;user_id=$name in the address.")
    }
}

/** A session is marked with the person who opened it. Its clones, such as a stream's, inherit the mark. */
private object Tenant {
  private val Mark = "sparkloom.tenant"
  private val MostParsed = 10000
  private val parsed = new ConcurrentHashMap[String, Tenant]
  private implicit val formats: Formats = DefaultFormats

  def parse(json: String): Tenant = {
    val fields = JsonMethods.parse(json)
    def text(name: String) = (fields \ name).extract[String]
    Tenant(text("name"), text("person"), text("role"), (fields \ "confined").extract[Boolean])
  }

  def of(session: SparkSession): Option[Tenant] = session.conf.getOption(Mark).map { mark =>
    // It is asked for many times in one analysis.
    if (parsed.size > MostParsed) parsed.clear()
    parsed.computeIfAbsent(mark, parse(_))
  }

  private def mark(session: SparkSession, tenant: Tenant): Unit = session.synchronized {
    of(session) match {
      case None =>
        session.conf.set(Mark, Serialization.write(tenant.productElementNames.zip(tenant.productIterator).toMap))
      case Some(opener) if opener == tenant =>
      case _ =>
        throw Coordinator.failure("NotAllowedError", "The session is another person's or role's. Open a new one.")
    }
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
  private val Credentials =
    Seq("authorization", "x-sparkloom-tenant", "x-sparkloom-person", "x-sparkloom-role", "x-sparkloom-proxy-secret")
  // How long a revoked token may still be accepted.
  private val TrustNanos = SECONDS.toNanos(2)
  private val proven = new ConcurrentHashMap[Map[String, String], (Tenant, Long)]

  /** Stops a server that would be open by mistake, however it was started. */
  def requireSafe(conf: SparkConf): Unit = {
    if (!conf.get("spark.connect.grpc.interceptor.classes", "").contains(classOf[Gate].getName)) {
      throw new SparkloomException(s"Add ${classOf[Gate].getName} to spark.connect.grpc.interceptor.classes.")
    }
    if (isRequired(conf) && !conf.get("spark.sql.extensions", "").contains(classOf[Extensions].getName)) {
      throw new SparkloomException(s"Add ${classOf[Extensions].getName} to spark.sql.extensions.")
    }
    val address = conf.getOption("spark.connect.grpc.binding.address")
    if (conf.get(Setting, "").isEmpty && !address.exists(InetAddress.getByName(_).isLoopbackAddress)) {
      throw new SparkloomException(s"The server would listen beyond loopback. Set $Setting to tokens, proxy or none.")
    }
  }

  def isRequired: Boolean = isRequired(SparkEnv.get.conf)

  private def isRequired(conf: SparkConf): Boolean = !Set("", "none")(conf.get(Setting, ""))

  def of(headers: Metadata): Identity = {
    // A header that is sent twice matches nothing.
    def header(name: String): String =
      Option(headers.getAll(Metadata.Key.of(name, Metadata.ASCII_STRING_MARSHALLER))).fold("")(_.asScala.mkString(","))

    if (MessageDigest.isEqual(header("x-sparkloom-coordinator").getBytes(UTF_8), secret.getBytes(UTF_8))) OwnCoordinator
    else if (!isRequired) Unchecked
    else tenantWith(Credentials.map(name => name -> header(name)).toMap)
  }

  private def tenantWith(credentials: Map[String, String]): Tenant = {
    val now = System.nanoTime()
    Option(proven.get(credentials)).collect { case (tenant, at) if now - at < TrustNanos => tenant }.getOrElse {
      proven.values.removeIf { case (_, at) => now - at >= TrustNanos }
      val tenant = Tenant.parse(new String(Coordinator.ask("Authenticate", credentials), UTF_8))
      proven.put(credentials, (tenant, now))
      tenant
    }
  }
}
