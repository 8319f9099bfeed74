package org.apache.spark.sparkloom

import scala.util.Try

import org.json4s.JBool

import org.apache.spark.sql.catalyst.analysis.{FunctionRegistry, FunctionRegistryBase, TableFunctionRegistry}
import org.apache.spark.sql.catalyst.expressions.{CreateMap, Expression, Literal, SchemaOfCsv, SchemaOfJson, SchemaOfXml}
import org.apache.spark.sql.types.StringType

/** Checks each call of a built-in function as Spark builds it, however its name was spelled or computed. */
private object BuiltIns {
  /** Each session starts with a copy of these registries, and a column's default is resolved in them. */
  lazy val guard: Unit = {
    wrap(FunctionRegistry.builtin)
    wrap(TableFunctionRegistry.builtin)
  }

  private def wrap[T](registry: FunctionRegistryBase[T]): Unit =
    for (name <- registry.listFunction(); info <- registry.lookupFunction(name); build <- registry.lookupFunctionBuilder(name)) {
      registry.registerFunction(name, info, (arguments: Seq[Expression]) => checked(name.funcName, arguments, build))
    }

  private def checked[T](name: String, arguments: Seq[Expression], build: Seq[Expression] => T): T =
    Confinement.active.filter(_.askOnce("is_plain_function", name) != JBool.True).fold(build(arguments)) { confinement =>
      confinement.ask("function", name, arguments.map(written))
      val built = build(arguments)
      for (call <- Some(built).collect { case call: Expression => call }; result <- Try(call.dataType)) {
        Analysed.checkType(confinement, result)
      }
      built
    }

  /** As `Argument` in rules.py. Nothing is computed, since it might come out otherwise the next time. */
  private def written(argument: Expression): Any = argument match {
    case Text(text) => text
    case _: SchemaOfCsv | _: SchemaOfJson | _: SchemaOfXml => ""
    case map: CreateMap if map.children.forall(Text.unapply(_).nonEmpty) && map.keys.distinct == map.keys =>
      map.keys.map(written).zip(map.values.map(written)).toMap
    case _ => null
  }

  private object Text {
    def unapply(expression: Expression): Option[String] = expression match {
      case Literal(text, _: StringType) if text != null => Some(text.toString)
      case _ => None
    }
  }
}
