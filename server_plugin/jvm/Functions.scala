package org.apache.spark.sparkloom

import java.nio.charset.StandardCharsets.{ISO_8859_1, UTF_8}
import java.util.{Collections, Locale, WeakHashMap}
import java.util.concurrent.ConcurrentHashMap
import java.util.concurrent.atomic.AtomicReference

import org.json4s.{DefaultFormats, Formats}
import org.json4s.jackson.Serialization

import org.apache.spark.connect.proto
import org.apache.spark.sql.connect.service.SessionHolder
import org.sparkproject.connect.protobuf.Message

/** Has a tenant's lasting functions registered in the sessions that name them. gateway/functions.py does the same. */
private object Functions {
  private type Fingerprints = Map[String, String]
  private implicit val formats: Formats = DefaultFormats

  // A request that is larger, or compressed, is taken to name every function.
  private val LargestSearched = 1 << 20
  private val ZstdFrame = new String(Array(0x28, 0xb5, 0x2f, 0xfd).map(_.toByte), ISO_8859_1)
  // So is one that lists the functions.
  private val Listing = raw"show\s+(\w+\s+)?functions".r
  private val LargestDescribing = 1 << 16

  private class Catalog(user: String) {
    lazy val functions: Fingerprints = ask("Functions", Map("user" -> user, "session" -> ""), Map.empty)
  }

  private val catalogs = new ConcurrentHashMap[String, Catalog]
  private val registered = Collections.synchronizedMap(new WeakHashMap[AnyRef, AtomicReference[Fingerprints]])

  /** After anyone's command, since a function may follow another tenant's alias, and an admin may roll one back. */
  def forget(): Unit = catalogs.clear()

  /** The request to go on with. */
  def prepare[Request <: Message](request: Request, caller: SessionHolder): Request = {
    val held = registered.computeIfAbsent(caller.session, _ => new AtomicReference(inherited(caller)))
    val catalog =
      try catalogs.computeIfAbsent(caller.userId, new Catalog(_)).functions
      // Plain Spark works without the coordinator.
      catch { case _: SparkloomException if held.get.isEmpty => Map.empty[String, String] }
    if (catalog.isEmpty && held.get.isEmpty) return request
    val (who, text) = (Map("user" -> caller.userId, "session" -> caller.sessionId), searched(request))
    val named = text.filter(Listing.findFirstIn(_).isEmpty).fold(catalog.keySet)(all => catalog.keySet.filter(all.contains(_)))
    held.synchronized {
      val present = named.map(_ -> "").toMap ++ held.get
      if (present.exists { case (name, fingerprint) => !catalog.get(name).contains(fingerprint) }) {
        held.set(ask("RegisterFunctions", who, present))
      }
    }
    if (named.nonEmpty && request.isInstanceOf[proto.ExecutePlanRequest] && text.exists(mayDescribe)) {
      val described = Coordinator.call("DescribeFunction", who, request.toByteArray)
      proto.ExecutePlanRequest.parseFrom(Envelope.deep(described)).asInstanceOf[Request]
    } else request
  }

  /** A clone starts with its parent's functions, in versions that are not known. The coordinator lists them. */
  private def inherited(caller: SessionHolder): Fingerprints =
    raw"\w+".r.findAllIn(caller.session.conf.get("sparkloom.functions", "")).map(_ -> "?").toMap

  /** In small letters. None if it cannot be searched. */
  private def searched(request: Message): Option[String] =
    Option
      .when(request.getSerializedSize <= LargestSearched)(new String(request.toByteArray, ISO_8859_1))
      .filterNot(_.contains(ZstdFrame))
      .map(_.toLowerCase(Locale.ROOT))

  private def mayDescribe(text: String): Boolean =
    text.length < LargestDescribing && text.contains("desc") && text.contains("function")

  private def ask(kind: String, caller: Map[String, String], payload: Fingerprints): Fingerprints = {
    val reply = Coordinator.call(kind, caller, Serialization.write(payload).getBytes(UTF_8))
    Serialization.read[Map[String, String]](new String(reply, UTF_8))
  }
}
