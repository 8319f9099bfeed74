package org.apache.spark.sparkloom

import java.nio.charset.StandardCharsets.UTF_8
import java.util.concurrent.ConcurrentHashMap
import java.util.concurrent.TimeUnit.SECONDS

import org.json4s.{DefaultFormats, JValue}
import org.json4s.jackson.{JsonMethods, Serialization}

import org.apache.spark.sql.{SparkSession, SparkSessionExtensions}
import org.apache.spark.sql.catalyst.parser.ParserInterface
import org.apache.spark.sql.internal.SQLConf

/** What a confined tenant's SQL may do. The shim finds out what it asks for, and the coordinator decides. */
private case class Confinement(tenant: Tenant) {
  /** Called before each of the session's requests. */
  def install(session: SparkSession): Unit = session.synchronized {
    val state = session.sessionState
    val rules = state.analyzer.extendedResolutionRules
    if (!rules.exists(_.isInstanceOf[Statements])) {
      Extensions.requireLoaded()
      Confinement.TurnedOff.foreach(state.conf.setConfString(_, "false"))
      TenantState.install(session, this)
      // An extension's rule would come after those of Spark's that list files and load data sources.
      Reflection.set(state.analyzer, "extendedResolutionRules", new Statements(this) +: rules)
    }
  }

  /** Throws the coordinator's refusal. The questions are those of confinement/questions.py. */
  def ask(question: String, arguments: Any*): JValue = {
    val payload = Serialization.write(question +: arguments)(DefaultFormats).getBytes(UTF_8)
    JsonMethods.parse(new String(Coordinator.call("Confine", tenant.caller(""), payload), UTF_8))
  }

  /** For an answer that only the server's settings decide. */
  def askOnce(question: String, arguments: Any*): JValue = remembered(Long.MaxValue, question, arguments)

  /** For an answer that links between files can change. One analysis comes by the same path many times. */
  def askOfFiles(question: String, arguments: Any*): JValue = remembered(SECONDS.toNanos(1), question, arguments)

  private def remembered(nanos: Long, question: String, arguments: Seq[Any]): JValue = {
    import Confinement.answers
    val (key, now) = ((tenant, question, arguments), System.nanoTime())
    Option(answers.get(key)).collect { case (answer, at) if now - at < nanos => answer }.getOrElse {
      val answer = ask(question, arguments: _*)
      if (answers.size > Confinement.MostAnswers) answers.clear()
      answers.put(key, (answer, now))
      answer
    }
  }
}

private object Confinement {
  val Substitution = "spark.sql.variable.substitute"
  // The single-pass resolver would run none of our rules.
  private val TurnedOff =
    Substitution +: Seq("enabled", "enabledTentatively", "dualRunWithLegacy").map("spark.sql.analyzer.singlePassResolver." + _)
  private val MostAnswers = 10000
  private val answers = new ConcurrentHashMap[Any, (JValue, Long)]

  def of(session: SparkSession): Option[Confinement] = Tenant.of(session).filter(_.confined).map(Confinement(_))

  /** Of the session for which this thread works. */
  def active: Option[Confinement] = SparkSession.getActiveSession.flatMap(of)
}

/** Named in spark.sql.extensions. It adds nothing to a server that does not authenticate. */
class Extensions extends (SparkSessionExtensions => Unit) {
  override def apply(extensions: SparkSessionExtensions): Unit = if (Identity.isRequired) {
    BuiltIns.guard
    extensions.injectParser(Extensions.parser)
    extensions.injectCheckRule(session => plan => Confinement.of(session).foreach(new Analysed(_, session).check(plan)))
    Extensions.loaded = true
  }
}

private object Extensions {
  @volatile private var loaded = false

  /** Spark only warns of an extension that it cannot load. */
  def requireLoaded(): Unit = if (!loaded) {
    throw Coordinator.failure("SetupError", s"Add ${classOf[Extensions].getName} to the server's spark.sql.extensions.")
  }

  private def parser(session: SparkSession, spark: ParserInterface): ParserInterface =
    Reflection.around(classOf[ParserInterface], spark) { (_, arguments, parse) =>
      Confinement.of(session).fold(parse(arguments)) { confinement =>
        val parsed = withoutSubstitution(parse(arguments))
        Statements.checkName(confinement, parsed)
        Statements.checkParsed(confinement, parsed)
        parsed
      }
    }

  /** The body of a view or a function is parsed with the settings that were stored with it. */
  private def withoutSubstitution(parse: => AnyRef): AnyRef =
    if (!SQLConf.get.variableSubstituteEnabled) parse
    else {
      val conf = SQLConf.get.clone()
      conf.setConfString(Confinement.Substitution, "false")
      SQLConf.withExistingConf(conf)(parse)
    }
}
