package org.apache.spark.sparkloom

import org.apache.spark.sql.SparkSession
import org.apache.spark.sql.catalyst.analysis.{ExpressionWithUnresolvedIdentifier, UnresolvedFunction}
import org.apache.spark.sql.catalyst.parser.CatalystSqlParser
import org.apache.spark.sql.catalyst.plans.logical.{Command, LeafNode, LogicalPlan}
import org.apache.spark.sql.catalyst.streaming.WriteToStream
import org.apache.spark.sql.execution.command.{CreateDataSourceTableAsSelectCommand, TruncateTableCommand}
import org.apache.spark.sql.execution.datasources.{HadoopFsRelation, InsertIntoHadoopFsRelationCommand, LogicalRelation, PartitioningAwareFileIndex}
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
        val usual = session.sessionState.catalog.defaultTablePath(create.table.identifier)
        confinement.ask("write", Seq(GuardedCatalog.path(create.table.storage.locationUri.getOrElse(usual))))
      case truncate: TruncateTableCommand =>
        catalog.requireWritable(session.sessionState.catalog.getTableMetadata(truncate.tableName))
      case stream: WriteToStream => stream.catalogTable.foreach(catalog.requireWritable)
      case _ => Analysed.checkScan(confinement, node)
    }
  }
}

private object Analysed {
  private val Default = "EXISTS_DEFAULT"

  def checkScan(confinement: Confinement, node: LogicalPlan): Unit = if (node.isInstanceOf[LeafNode] && node.resolved) {
    Some(node).collect { case scan: LogicalRelation => scan.relation }.collect { case files: HadoopFsRelation => files.location }.foreach {
      // A log in the folder, or in the stream's checkpoint, names these files.
      case index: PartitioningAwareFileIndex if node.isStreaming || index.getClass.getSimpleName == "MetadataLogFileIndex" =>
        confinement.askOfFiles("logged", index.allFiles().map(_.getPath.getParent.toString).distinct)
      case _ =>
    }
    checkType(confinement, node.schema)
  }

  /** A file's own schema can name a class, or give a column a default that executors would compute. */
  def checkType(confinement: Confinement, dataType: DataType): Unit = dataType match {
    case defined: UserDefinedType[_] => confinement.askOnce("data_type", defined.json)
    case array: ArrayType => checkType(confinement, array.elementType)
    case map: MapType => Seq(map.keyType, map.valueType).foreach(checkType(confinement, _))
    case struct: StructType =>
      for (field <- struct) {
        checkType(confinement, field.dataType)
        if (field.metadata.contains(Default)) CatalystSqlParser.parseExpression(field.metadata.getString(Default)).foreach {
          case call: UnresolvedFunction => confinement.askOnce("function", call.nameParts.last, call.arguments.map(_ => null))
          case _: ExpressionWithUnresolvedIdentifier => confinement.ask("refuse", "IDENTIFIER in a column's default")
          case _ =>
        }
      }
    case _ =>
  }
}
