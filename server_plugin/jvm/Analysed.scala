package org.apache.spark.sparkloom

import org.apache.spark.sql.SparkSession
import org.apache.spark.sql.catalyst.analysis.{ExpressionWithUnresolvedIdentifier, UnresolvedFunction}
import org.apache.spark.sql.catalyst.parser.CatalystSqlParser
import org.apache.spark.sql.catalyst.plans.logical.{Command, LeafNode, LogicalPlan, V2WriteCommand}
import org.apache.spark.sql.catalyst.streaming.WriteToStream
import org.apache.spark.sql.execution.command.{CreateDataSourceTableAsSelectCommand, TruncateTableCommand}
import org.apache.spark.sql.execution.datasources.{FileIndex, HadoopFsRelation, InsertIntoHadoopFsRelationCommand, LogicalRelation, PartitioningAwareFileIndex}
import org.apache.spark.sql.execution.datasources.v2.{DataSourceV2Relation, FileTable}
import org.apache.spark.sql.types.{ArrayType, DataType, MapType, StructType, UserDefinedType}

/** Checks what only the analysis reveals: where a plan writes, and what the files that it reads say. */
private class Analysed(confinement: Confinement, session: SparkSession) {
  private def catalog = TenantState.catalogOf(session)

  def check(plan: LogicalPlan): Unit = plan.foreachWithSubqueries { node =>
    if (node.isInstanceOf[Command]) Statements.checkClass(confinement, node, mustBeListed = true)
    // These touch files before they tell the catalog.
    node match {
      case insert: InsertIntoHadoopFsRelationCommand =>
        insert.catalogTable.foreach(catalog.requireWritable)
        confinement.ask("write", Seq(insert.outputPath.toString))
      case create: CreateDataSourceTableAsSelectCommand if !session.sessionState.catalog.tableExists(create.table.identifier) =>
        catalog.requireOpen(create.table.identifier.database.getOrElse(session.sessionState.catalog.getCurrentDatabase))
        val usual = session.sessionState.catalog.defaultTablePath(create.table.identifier)
        confinement.ask("write", Seq(GuardedCatalog.path(create.table.storage.locationUri.getOrElse(usual))))
      case truncate: TruncateTableCommand =>
        catalog.requireWritable(session.sessionState.catalog.getTableMetadata(truncate.tableName))
      case write: V2WriteCommand =>
        Analysed.filesOf(write.table).foreach(files => confinement.ask("write", files.rootPaths.map(_.toString)))
      case stream: WriteToStream => stream.catalogTable.foreach(catalog.requireWritable)
      case _ => Analysed.checkScan(confinement, node)
    }
    if (node.isStreaming && node.children.isEmpty) checkResumedSettings()
  }

  /** A stream goes on with the settings in its checkpoint, of which these two can name a class. */
  private def checkResumedSettings(): Unit =
    for (name <- Seq("providerClass", "compression.codec"); key = s"spark.sql.streaming.stateStore.$name") {
      val value = session.conf.get(key)
      if (!session.sparkContext.getConf.getOption(key).contains(value)) confinement.askOnce("resumed", value)
    }
}

private object Analysed {
  private val Defaults = Seq("EXISTS_DEFAULT", "CURRENT_DEFAULT")

  def checkScan(confinement: Confinement, node: LogicalPlan): Unit = if (node.isInstanceOf[LeafNode] && node.resolved) {
    filesOf(node).foreach {
      // A log in the folder, or in the stream's checkpoint, names these files.
      case index: PartitioningAwareFileIndex if node.isStreaming || index.getClass.getSimpleName == "MetadataLogFileIndex" =>
        val files = index.allFiles().map(_.getPath.toString)
        val unchecked = if (node.isStreaming) files else files.filterNot(GuardedCatalog.holds(index.rootPaths.head.toString, _))
        if (unchecked.nonEmpty) confinement.ask("logged", unchecked)
      case _ =>
    }
    checkType(confinement, node.schema)
  }

  private def filesOf(node: LogicalPlan): Option[FileIndex] = node match {
    case scan: LogicalRelation => Some(scan.relation).collect { case files: HadoopFsRelation => files.location }
    case scan: DataSourceV2Relation => Some(scan.table).collect { case files: FileTable => files.fileIndex }
    case _ => None
  }

  /** A file's own schema can name a class, or give a column a default that executors would compute. */
  def checkType(confinement: Confinement, dataType: DataType): Unit = dataType match {
    case defined: UserDefinedType[_] => confinement.askOnce("data_type", defined.json)
    case array: ArrayType => checkType(confinement, array.elementType)
    case map: MapType => Seq(map.keyType, map.valueType).foreach(checkType(confinement, _))
    case struct: StructType =>
      for (field <- struct) {
        checkType(confinement, field.dataType)
        val defaults = Defaults.filter(field.metadata.contains).map(field.metadata.getString)
        for (default <- defaults; part <- CatalystSqlParser.parseExpression(default)) part match {
          case call: UnresolvedFunction => confinement.askOnce("function", call.nameParts.last, call.arguments.map(_ => null))
          case _: ExpressionWithUnresolvedIdentifier => confinement.ask("refuse", "IDENTIFIER in a column's default")
          case _ =>
        }
      }
    case _ =>
  }
}
