package org.apache.spark.sparkloom

import scala.jdk.CollectionConverters._
import scala.util.Try

import org.apache.spark.sql.catalyst.analysis.{FakeSystemCatalog, ResolvedPartitionSpec, UnresolvedPartitionSpec, UnresolvedRelation}
import org.apache.spark.sql.catalyst.catalog.{CatalogStorageFormat, CatalogTable, UnresolvedCatalogRelation}
import org.apache.spark.sql.catalyst.expressions.Literal
import org.apache.spark.sql.catalyst.plans.logical._
import org.apache.spark.sql.catalyst.rules.Rule
import org.apache.spark.sql.catalyst.streaming.StreamingRelationV2
import org.apache.spark.sql.connector.catalog.CatalogPlugin
import org.apache.spark.sql.execution.command.{ResetCommand, SetCommand}
import org.apache.spark.sql.execution.datasources.{CreateTempViewUsing, DataSource, RefreshResource}
import org.apache.spark.sql.execution.datasources.v2.DataSourceV2Relation
import org.apache.spark.sql.types.DataType
import org.apache.spark.sql.util.CaseInsensitiveStringMap

/**
 * Checks what a plan names. It runs in each round of the analysis: after names have been looked up and IDENTIFIER()
 * has been computed, and before Spark turns to files. Views and subqueries have rounds of their own.
 */
private class Statements(confinement: Confinement) extends Rule[LogicalPlan] {
  import confinement.{askOfFiles, askOnce}

  override def apply(plan: LogicalPlan): LogicalPlan = {
    if (!plan.analyzed) {
      checkNode(plan)
      plan.children.foreach(apply)
      // The table of an INSERT or of a time travel is not a child.
      plan.productIterator.foreach {
        case target: LogicalPlan if target.children.isEmpty && !plan.children.exists(_ eq target) => checkNode(target)
        case _ =>
      }
    }
    plan
  }

  private def checkNode(node: LogicalPlan): Unit = {
    Statements.checkClass(confinement, node, mustBeListed = node.isInstanceOf[Command])
    if (node.children.isEmpty && !node.resolved) Statements.checkNames(confinement, node)
    node match {
      case relation: UnresolvedRelation =>
        checkOptions(relation.options)
        relation.multipartIdentifier match {
          case Seq(format, path) if Try(DataSource.lookupDataSource(format, conf)).isSuccess =>
            askOfFiles("source", format, Map("path" -> path))
          case _ =>
        }
      case relation: UnresolvedCatalogRelation => checkOptions(relation.options)
      case relation: DataSourceV2Relation if relation.catalog.nonEmpty => checkOptions(relation.options)
      case relation: StreamingRelationV2 if relation.catalog.nonEmpty => checkOptions(relation.extraOptions)
      case view: CreateTempViewUsing => askOfFiles("source", view.provider, view.options)
      case refresh: RefreshResource => askOfFiles("read", Seq(refresh.path))
      case insert: InsertIntoDir =>
        askOfFiles("directory", insert.provider.getOrElse(""), insert.storage.properties, location(insert.storage).toSeq)
      case _: CacheTable | _: CacheTableAsSelect => // Their options are only a storage level.
      case set: SetCommand =>
        val (key, value) = set.kv.getOrElse("" -> None)
        askOnce("setting", key, value.orNull, value.nonEmpty)
      case reset: ResetCommand => askOnce("setting", reset.config.getOrElse(""), null, true)
      case command: Command => checkCommand(command)
      case create: org.apache.spark.sql.execution.datasources.CreateTable => checkDefinition(create, inAddedCatalog = false)
      case _ => Analysed.checkScan(confinement, node)
    }
  }

  private def checkOptions(options: CaseInsensitiveStringMap): Unit = {
    val chosen = options.asCaseSensitiveMap.asScala.toMap - "__required_write_privileges__"
    if (chosen.nonEmpty) askOfFiles("options", chosen)
  }

  /** Its first child is what it acts on. Until that is known, Spark does nothing with it either. */
  private def checkCommand(command: Command): Unit = if (command.children.take(1).forall(_.resolved)) {
    val inAddedCatalog = command.children.take(1).flatMap(_.productIterator).exists {
      case FakeSystemCatalog => false // It stands for what is temporary.
      case catalog: CatalogPlugin => !catalog.name.equalsIgnoreCase("spark_catalog")
      case _ => false
    }
    if (inAddedCatalog) askOnce("in_added_catalog", Statements.nameOf(command))
    // Spark makes the other commands from these, and adds properties of its own.
    val isAsWritten = command.getClass.getPackage == classOf[Command].getPackage ||
      Set("CreateTableLikeCommand", "SaveAsV1TableCommand")(command.nodeName)
    if (isAsWritten) checkDefinition(command, inAddedCatalog)
  }

  /** By the names of fields, which are alike in all commands and all versions of Spark. */
  private def checkDefinition(command: Product, inAddedCatalog: Boolean): Unit = {
    def fields(of: Product): Seq[(String, Any)] = of.productElementNames.zip(of.productIterator).toSeq.flatMap {
      case (_, spec: TableSpec) => fields(spec)
      case (_, table: CatalogTable) => fields(table)
      case (_, storage: CatalogStorageFormat) =>
        location(storage).map("location" -> _).toSeq ++ storage.serde.map("serde" -> _) :+ ("options" -> storage.properties)
      case (name, values: Seq[_]) =>
        values.flatMap {
          case partition: UnresolvedPartitionSpec => partition.location.map("location" -> _)
          case partition: ResolvedPartitionSpec => partition.location.map("location" -> _)
          case value => Some(name -> value)
        }
      case (name, value: Option[_]) => value.map(name -> _)
      case other => Some(other)
    }
    val named = fields(command).collect {
      case (name @ ("location" | "provider" | "propertyKeys"), text: String) => Seq(name, text)
      case (name @ ("options" | "properties"), map: Map[_, _]) if map.nonEmpty => Seq(name, map)
      case ("serde" | "serdeInfo", _) => Seq("serde", "")
    }
    val ofDatabase = command.productPrefix.contains("Namespace")
    if (named.nonEmpty) askOfFiles("definition", named, inAddedCatalog, ofDatabase)
  }

  private def location(storage: CatalogStorageFormat): Option[String] = storage.locationUri.map(GuardedCatalog.path)
}

private object Statements {
  private val FullPath = raw"(?s)(?:[\w+.-]+:)?/.*".r

  /** All of what was parsed, also the statements of a script that have not run, and what EXPLAIN holds. */
  def checkParsed(confinement: Confinement, parsed: Any): Unit = parsed match {
    case _: Literal | _: DataType =>
    case many: Iterable[_] => many.foreach(checkParsed(confinement, _))
    case product: Product =>
      for (node <- Some(product).collect { case node: LogicalPlan => node }) {
        checkClass(confinement, node, mustBeListed = true)
        if (node.children.isEmpty) checkNames(confinement, node)
      }
      product.productIterator.foreach(checkParsed(confinement, _))
    case _ =>
  }

  /** A read's paths are no name, and were checked with the request. */
  def checkNames(confinement: Confinement, leaf: LogicalPlan): Unit =
    for ((field, value) <- leaf.productElementNames.zip(leaf.productIterator) if field != "paths") checkName(confinement, value)

  /** A catalog that the operator added may take a table's name for a path, as soon as it is looked up. */
  def checkName(confinement: Confinement, name: Any): Unit = name match {
    case parts: Seq[_] =>
      parts.takeRight(2) match {
        case Seq(format: String, path: String) if FullPath.matches(path) =>
          confinement.askOfFiles("source", format, Map("path" -> path))
        case _ =>
      }
    case _ =>
  }

  def checkClass(confinement: Confinement, node: LogicalPlan, mustBeListed: Boolean): Unit =
    confinement.askOnce("plan", nameOf(node), mustBeListed)

  private def nameOf(node: LogicalPlan): String = node.getClass.getName
}
