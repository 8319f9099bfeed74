package org.apache.spark.sparkloom

import java.io.{BufferedOutputStream, DataInputStream, DataOutputStream, IOException}
import java.net.UnixDomainSocketAddress
import java.nio.channels.{Channels, ClosedByInterruptException, SocketChannel}
import java.nio.charset.StandardCharsets.UTF_8
import java.nio.file.{Files, Path}
import java.util.concurrent.TimeUnit.SECONDS

import scala.util.{Try, Using}

import org.json4s.DefaultFormats
import org.json4s.jackson.Serialization

import org.apache.spark.{SPARK_VERSION, SparkConf}
import org.apache.spark.scheduler.{SparkListener, SparkListenerApplicationEnd, SparkListenerEvent}
import org.apache.spark.sql.catalyst.expressions.NamedExpression
import org.apache.spark.sql.connect.service.{SparkListenerConnectServiceStarted, SparkListenerConnectSessionClosed}
import org.apache.spark.util.SignalUtils

/** Carries the coordinator's words to the client, without a stack trace. */
class SparkloomException(message: String) extends RuntimeException(message, null, false, false)

/** Named in spark.extraListeners, which unlike spark.plugins needs no jar on executors. */
class Lifecycle(conf: SparkConf) extends SparkListener {
  Identity.requireSafe(conf)
  Coordinator.start(conf)
  // Spark's optimizer numbers a lambda's variables from 0, and so takes the first columns of a new JVM for them.
  for (_ <- 1 to 1000) NamedExpression.newExprId
  // Not a shutdown hook, since jobs need all of Spark to reach a checkpoint. `false` lets the JVM end after.
  for (signal <- Seq("TERM", "INT")) SignalUtils.register(signal) { Coordinator.drain(conf); false }

  override def onOtherEvent(event: SparkListenerEvent): Unit = event match {
    case started: SparkListenerConnectServiceStarted => Coordinator.port = started.bindingPort
    case closed: SparkListenerConnectSessionClosed => Daemons.stop(closed.userId, closed.sessionId)
    case _ =>
  }

  override def onApplicationEnd(end: SparkListenerApplicationEnd): Unit = Coordinator.stop()
}

/**
 * Keeps the Python coordinator running, and calls it over a socket in a folder that only this user can open.
 * Its standard input gets the cluster's state as lines of JSON, and closes when this JVM ends in any way.
 */
private object Coordinator {
  private val ConnectSeconds = 60
  private val CrashesBeforeFailingFast = 2
  // A socket's whole path may have about 100 bytes, of which ours adds 38. A Mac's TMPDIR alone has 48.
  private val LongestTemporaryFolder = 62
  // As in config.py.
  private val StallSeconds = 120.0
  private val ShortestStallSeconds = 10.0

  @volatile var port = 0
  @volatile private var folder: Path = _
  @volatile private var process: Process = _
  @volatile private var python = ""
  @volatile private var exits, earlyExits = 0
  @volatile private var stopped = false

  def start(conf: SparkConf): Unit = {
    val usual = Path.of(sys.props("java.io.tmpdir")).toAbsolutePath
    val hasRoom = usual.toString.getBytes(UTF_8).length <= LongestTemporaryFolder
    folder = Files.createTempDirectory(if (hasRoom) usual else Path.of("/tmp"), "sparkloom-")
    python = conf.get("spark.sparkloom.python", sys.env.getOrElse("PYSPARK_PYTHON", "python3"))
    inBackground("sparkloom-coordinator") { while (!stopped) runOnce(conf) }
    inBackground("sparkloom-watchdog") { endWhenFrozen(conf) }
  }

  private def inBackground(name: String)(work: => Unit): Thread = {
    val thread = new Thread(() => work, name)
    thread.setDaemon(true)
    thread.start()
    thread
  }

  /** This is the deadline of every call. It counts its own sleeps, so a pause of the whole server is no stall. */
  private def endWhenFrozen(conf: SparkConf): Unit = {
    val limit = Try(conf.get("spark.sparkloom.stallSeconds").toDouble).getOrElse(StallSeconds).max(ShortestStallSeconds)
    var (signs, silentSeconds) = (Option.empty[Any], 0)
    while (true) {
      Thread.sleep(1000)
      val running = Option(process).filter(_.isAlive).map(_.toHandle)
      val latest = running.map(each => (each.pid, each.info.totalCpuDuration, folder.resolve("alive").toFile.lastModified))
      silentSeconds = if (latest == signs) silentSeconds + 1 else 0
      signs = latest
      for (frozen <- running if silentSeconds >= limit) {
        System.err.println(s"Sparkloom's coordinator has been frozen for $silentSeconds s, and is replaced.")
        frozen.destroyForcibly()
      }
    }
  }

  def stop(): Unit = {
    stopped = true
    Option(process).foreach { running =>
      Try(running.getOutputStream.close())
      if (!running.waitFor(10, SECONDS)) running.destroyForcibly()
    }
  }

  /** The coordinator keeps to the time allowed. The limit here is for one that does not answer at all. */
  def drain(conf: SparkConf): Unit = if (Files.exists(folder.resolve("socket"))) {
    val asking = inBackground("sparkloom-drain") { Try(ask("Drain", Map.empty)) }
    val seconds = Try(conf.get("spark.sparkloom.drainSeconds").toDouble).getOrElse(0.0)
    asking.join(SECONDS.toMillis(seconds.toLong + 30))
  }

  /** A question of the shim's own, which no client can put. */
  def ask(kind: String, details: Map[String, String]): Array[Byte] =
    call(kind, Map("user" -> "", "session" -> ""), json(details))

  def call(kind: String, caller: Map[String, String], payload: Array[Byte]): Array[Byte] =
    try Using.resource(connect()) { channel =>
      val out = new DataOutputStream(new BufferedOutputStream(Channels.newOutputStream(channel)))
      for (frame <- Seq(json(caller + ("kind" -> kind)), payload)) {
        out.writeInt(frame.length)
        out.write(frame)
      }
      out.flush()
      val in = new DataInputStream(Channels.newInputStream(channel))
      val succeeded = in.readBoolean()
      val reply = new Array[Byte](in.readInt())
      in.readFully(reply)
      if (succeeded) reply else throw new SparkloomException(new String(reply, UTF_8))
    } catch {
      case _: ClosedByInterruptException => throw new InterruptedException
      case _: IOException => throw failure("UnreachableError", "The coordinator is restarting. Try again.")
    }

  private def connect(): SocketChannel = {
    if (folder == null) {
      throw failure("SetupError", s"Add ${classOf[Lifecycle].getName} to the server's spark.extraListeners.")
    }
    val address = UnixDomainSocketAddress.of(folder.resolve("socket"))
    val deadline = System.nanoTime() + SECONDS.toNanos(ConnectSeconds)
    while (!stopped && System.nanoTime() < deadline) {
      try return SocketChannel.open(address)
      catch { case error: IOException if !error.isInstanceOf[ClosedByInterruptException] => }
      if (earlyExits >= CrashesBeforeFailingFast) throw doesNotStart
      Thread.sleep(50)
    }
    throw new IOException
  }

  private def runOnce(conf: SparkConf): Unit = {
    val socket = folder.resolve("socket")
    Files.deleteIfExists(socket)
    try {
      process = new ProcessBuilder(python, "-P", "-m", "sparkloom_server.coordinator", folder.toString)
        .redirectOutput(ProcessBuilder.Redirect.INHERIT)
        .redirectError(ProcessBuilder.Redirect.INHERIT)
        .start()
      val facts = Map("secret" -> Identity.secret, "spark" -> SPARK_VERSION, "java" -> sys.props("java.version"))
      tell(conf.getAll.toMap ++ facts.map { case (name, value) => s"shim.$name" -> value })
      while (!process.waitFor(200, java.util.concurrent.TimeUnit.MILLISECONDS)) tell(Workload.state + ("port" -> port))
      if (!stopped) System.err.println(s"Sparkloom's coordinator ended with status ${process.exitValue}.")
    } catch {
      case error: IOException if !stopped => System.err.println(s"Sparkloom's coordinator ended: $error")
      case _: IOException =>
    }
    exits += 1
    if (exits == CrashesBeforeFailingFast) Try(tellServe())
    earlyExits = if (Files.exists(socket)) 0 else earlyExits + 1
    Thread.sleep(1000L * earlyExits.min(10))
  }

  /** `sparkloom serve` waits for a file that the coordinator writes, unless it dies first. As in serve.py. */
  private def tellServe(): Unit = for (ready <- sys.env.get("SPARKLOOM_READY_FILE")) {
    // This fails if the file is there.
    Files.move(Files.writeString(Path.of(s"$ready.draft"), doesNotStart.getMessage), Path.of(ready))
  }

  private def doesNotStart = failure(
    "SetupError",
    s"The coordinator does not start with $python; the server's log says why. Set " +
      "spark.sparkloom.python to a Python that has sparkloom[server].")

  private def tell(message: AnyRef): Unit = {
    process.getOutputStream.write(json(message) :+ '\n'.toByte)
    process.getOutputStream.flush()
  }

  private def json(value: AnyRef): Array[Byte] = Serialization.write(value)(DefaultFormats).getBytes(UTF_8)

  def failure(kind: String, text: String) = new SparkloomException(s"[sparkloom:$kind] $text [/sparkloom]")
}
