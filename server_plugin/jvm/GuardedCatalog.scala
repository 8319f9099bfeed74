package org.apache.spark.sparkloom

import java.net.URI

import org.apache.hadoop.fs.Path
import org.json4s.{JArray, JBool, JString}

import org.apache.spark.SparkContext
import org.apache.spark.sql.catalyst.catalog._
import org.apache.spark.sql.catalyst.catalog.CatalogTableType.{EXTERNAL, MANAGED}
import org.apache.spark.sql.catalyst.parser.CatalystSqlParser
import org.apache.spark.sql.internal.SQLConf
import org.apache.spark.sql.types.StructType

/** Spark's own catalog, as one tenant may use it. Every route to a table, a view or a function passes here. */
private class GuardedCatalog(confinement: Confinement, real: ExternalCatalog) {
  import GuardedCatalog._
  import confinement.{ask, askOfFiles, askOnce}

  private val mine = Owner -> confinement.tenant.name

  // By the methods' names, so that one which a later Spark adds is refused.
  val proxy: ExternalCatalog = Reflection.around(classOf[ExternalCatalog], real) { (method, arguments, proceed) =>
    def result[T] = proceed(arguments).asInstanceOf[T]
    def withFirst(first: AnyRef) = proceed(first +: arguments.tail)

    if (method.startsWith("create") || method.startsWith("alter")) arguments.foreach(checkStored)
    (method, arguments) match {
      case ("databaseExists" | "tableExists" | "functionExists" | "setCurrentDatabase", _) => proceed(arguments)

      case ("listDatabases", _) => result[Seq[String]].filter(name => isOpen(real.getDatabase(name).properties))
      case ("getDatabase", _) => shown(result[CatalogDatabase])
      case ("createDatabase", Seq(database: CatalogDatabase, _)) => withFirst(created(database))
      case ("alterDatabase", Seq(database: CatalogDatabase)) =>
        requireOwn(real.getDatabase(database.name))
        withFirst(placed(database))
      case ("dropDatabase", (name: String) +: _) =>
        if (real.databaseExists(name)) requireDroppable(real.getDatabase(name))
        proceed(arguments)

      case ("listTables" | "listViews", (database: String) +: _) =>
        visible(real.getTablesByName(database, result[Seq[String]])).map(_.identifier.table)
      case ("getTablesByName", _) => visible(result[Seq[CatalogTable]]).map(shown)
      case ("getTable", _) =>
        val table = readable(result[CatalogTable])
        if (isStreamsTarget) requireWritable(table)
        shown(table)
      case ("createTable", Seq(table: CatalogTable, _)) => create(table, withFirst)
      case ("alterTable", Seq(table: CatalogTable)) => withFirst(altered(table))
      case ("alterTableDataSchema" | "alterTableSchema" | "alterTableStats", Table(table)) =>
        requireOwn(table)
        proceed(arguments)
      case ("dropTable", (database: String) +: (name: String) +: _) =>
        if (real.tableExists(database, name)) requireDroppable(real.getTable(database, name))
        proceed(arguments)
      case ("renameTable", Table(table)) =>
        requireDroppable(table)
        if (table.tableType == MANAGED) move(table, arguments.last.toString) else proceed(arguments)

      case ("listPartitionNames", Table(table)) =>
        readable(table)
        proceed(arguments)
      case ("getPartition" | "getPartitionOption" | "listPartitions" | "listPartitionsByFilter", Table(table)) =>
        readable(table)
        val found = proceed(arguments)
        val strays = elsewhere(table, partitionsIn(found))
        if (strays.nonEmpty) askOfFiles("partitions", table.qualifiedName, strays, false)
        found
      case ("createPartitions" | "alterPartitions", Table(table)) =>
        requireOwn(table)
        place(table, partitionsIn(arguments(2)).map(locationOf(table, _)))
        proceed(arguments)
      case ("dropPartitions" | "renamePartitions", Table(table)) =>
        requireDroppable(table)
        proceed(arguments)

      case ("listFunctions", (database: String) +: _) =>
        result[Seq[String]].filter(name => inSql(real.getFunction(database, name)).map(_.properties).exists(isOpen))
      case ("getFunction", _) =>
        val function = result[CatalogFunction]
        askOnce("use", about(function), requireSql(function).properties.get(Owner).orNull)
        function
      case ("createFunction" | "alterFunction", Seq(database: String, function: CatalogFunction)) =>
        requireOpen(database)
        requireOwnFunction(database, function.identifier.funcName)
        val parsed = requireSql(function)
        proceed(Seq(database, parsed.copy(properties = parsed.properties + mine).toCatalogFunction))
      case ("dropFunction", Seq(database: String, name: String)) =>
        requireOwnFunction(database, name)
        proceed(arguments)

      case _ => ask("refuse", s"The catalog's $method")
    }
  }

  /** Its rows, in all of its partitions. */
  def requireWritable(shown: CatalogTable): Unit = {
    val table = real.getTable(shown.database, shown.identifier.table)
    ask("write_table", described(table))
    val strays = elsewhere(table, partitionsOf(table))
    if (strays.nonEmpty) ask("partitions", table.qualifiedName, strays, true)
  }

  /** A trusted tenant may run what is stored, unchecked. So it must mean then what it means now. */
  private def checkStored(definition: AnyRef): Unit = definition match {
    case table: CatalogTable =>
      table.viewText.foreach(ask("stored_sql", _))
      checkStored(table.schema)
    case schema: StructType => Analysed.checkType(confinement, schema)
    case function: CatalogFunction =>
      val parsed = requireSql(function)
      ask("stored_sql", (parsed.exprText ++ parsed.queryText ++ parsed.inputParam.map(_.toDDL)).mkString(" "))
    case _ =>
  }

  private def isOpen(properties: Map[String, String]) = askOnce("is_open", properties.get(Owner).orNull) == JBool.True

  // Databases

  /** Spark puts a managed table in its database's folder, so a tenant is shown one that it may write. */
  private def shown(database: CatalogDatabase): CatalogDatabase = {
    val JString(folder) = askOfFiles("database_folder", database.name, path(database.locationUri))
    val moved = database.copy(locationUri = new Path(folder).toUri, properties = database.properties - Owner)
    if (isOpen(database.properties)) moved else moved.copy(description = "", properties = Map.empty)
  }

  private def created(database: CatalogDatabase): CatalogDatabase = {
    val isUsual = new Path(database.locationUri) == new Path(SQLConf.get.warehousePath, s"${database.name}.db")
    placed(if (isUsual) shown(database) else database)
  }

  private def placed(database: CatalogDatabase): CatalogDatabase = {
    ask("write", Seq(path(database.locationUri)))
    database.copy(properties = database.properties + mine)
  }

  /** To what the tenant makes. */
  def requireOpen(name: String): Unit = {
    val database = real.getDatabase(name)
    askOnce("change", s"Adding to the database ${database.name}")
    askOnce("use", s"database ${database.name}", database.properties.get(Owner).orNull)
  }

  private def requireOwn(database: CatalogDatabase): Unit =
    askOnce("own", s"database ${database.name}", database.properties.get(Owner).orNull)

  private def requireDroppable(database: CatalogDatabase): Unit = {
    requireOwn(database)
    for (name <- real.listTables(database.name)) requireDroppable(real.getTable(database.name, name))
    for (name <- real.listFunctions(database.name, "*")) requireOwnFunction(database.name, name)
    ask("write", Seq(path(database.locationUri)))
  }

  // Tables and views

  private object Table {
    def unapply(arguments: Seq[AnyRef]): Option[CatalogTable] =
      Some(real.getTable(arguments(0).toString, arguments(1).toString))
  }

  private def readable(table: CatalogTable): CatalogTable = {
    askOfFiles("read_table", described(table))
    table
  }

  private def visible(tables: Seq[CatalogTable]): Seq[CatalogTable] = {
    val JArray(verdicts) = ask("visible", tables.map(described))
    tables.zip(verdicts).collect { case (table, JBool.True) => table }
  }

  private def shown(table: CatalogTable): CatalogTable = table.copy(properties = table.properties - Owner)

  private def requireOwn(table: CatalogTable): Unit = ask("own_table", described(table))

  private def requireDroppable(table: CatalogTable): Unit = {
    requireOwn(table)
    if (table.tableType == MANAGED) requireWritable(table)
  }

  private def create(asked: CatalogTable, proceed: CatalogTable => AnyRef): AnyRef = {
    requireOpen(asked.database)
    val needsFolder = asked.tableType == MANAGED && asked.storage.locationUri.isEmpty
    val folder = Option.when(needsFolder)(usualFolder(asked.database, asked.identifier.table))
    val located = folder.fold(asked)(each => asked.withNewStorage(locationUri = Some(each.toUri)))
    val table = located.copy(properties = located.properties + mine)
    place(table, table.storage.locationUri.map(path).toSeq)
    readable(table)
    if (!real.tableExists(table.database, table.identifier.table)) folder.foreach(each => files(each).mkdirs(each))
    proceed(table)
  }

  private def altered(asked: CatalogTable): CatalogTable = {
    val before = real.getTable(asked.database, asked.identifier.table)
    requireOwn(before)
    val table = asked.copy(properties = asked.properties - Owner ++ before.properties.get(Owner).map(Owner -> _))
    place(table, table.storage.locationUri.map(path).toSeq)
    readable(table)
  }

  /** The catalog makes a folder that is missing, and will one day delete a managed table's. */
  private def place(table: CatalogTable, folders: Seq[String]): Unit = if (folders.nonEmpty) {
    if (table.tableType != MANAGED) ask("read", folders)
    val written = folders.filter(each => table.tableType == MANAGED || !files(new Path(each)).exists(new Path(each)))
    // One claim on the table's folder does for all partitions in it.
    ask("write", written.map(each => table.storage.locationUri.map(path).filter(holds(_, each)).getOrElse(each)).distinct)
  }

  /** The catalog itself would move a managed table into the warehouse, so it renames an external one. */
  private def move(table: CatalogTable, name: String): AnyRef = {
    val (from, to, partitions) = (new Path(table.location), usualFolder(table.database, name), partitionsOf(table))
    ask("write", Seq(to.toString))
    files(to).mkdirs(to.getParent)
    if (files(to).exists(to) || !files(from).rename(from, to)) {
      throw Coordinator.failure("StoreError", s"The table's folder cannot be moved to $to.")
    }
    real.alterTable(table.copy(tableType = EXTERNAL))
    real.renameTable(table.database, table.identifier.table, name)
    real.alterTable(real.getTable(table.database, name).copy(tableType = MANAGED).withNewStorage(locationUri = Some(to.toUri)))
    val moved = partitions.filter(each => holds(from.toString, path(each.location))).map { each =>
      val folder = new Path(to.toString + path(each.location).stripPrefix(from.toString))
      each.copy(storage = each.storage.copy(locationUri = Some(folder.toUri)))
    }
    if (moved.nonEmpty) real.alterPartitions(table.database, name, moved)
    null
  }

  private def usualFolder(database: String, table: String) =
    new Path(new Path(shown(real.getDatabase(database)).locationUri), table)

  private def partitionsOf(table: CatalogTable): Seq[CatalogTablePartition] =
    if (table.partitionColumnNames.isEmpty) Nil else real.listPartitions(table.database, table.identifier.table)

  // Functions

  private def requireSql(function: CatalogFunction): SQLFunction = {
    if (!function.isUserDefinedFunction) ask("refuse", s"The ${about(function)}, which is a class,")
    inSql(function).get
  }

  private def requireOwnFunction(database: String, name: String): Unit = if (real.functionExists(database, name)) {
    val function = real.getFunction(database, name)
    askOnce("own", about(function), requireSql(function).properties.get(Owner).orNull)
  }
}

private object GuardedCatalog {
  /** A property of all that a confined tenant makes, which it neither sees nor sets. */
  private val Owner = "sparkloom.owner"

  def path(uri: URI): String = new Path(uri).toString

  private def files(path: Path) = path.getFileSystem(SparkContext.getActive.get.hadoopConfiguration)

  def holds(folder: String, path: String): Boolean = s"$path/".startsWith(s"$folder/") && !s"$path/".contains("/../")

  /** As `Table` in tables.py. */
  private def described(table: CatalogTable): Map[String, Any] = Map(
    "name" -> table.qualifiedName,
    "owner" -> table.properties.get(Owner).orNull,
    "is_view" -> (table.tableType == CatalogTableType.VIEW),
    "provider" -> table.provider.getOrElse(""),
    "hive_classes" -> (table.storage.serde ++ table.storage.inputFormat).toSeq,
    "options" -> table.storage.properties,
    "location" -> table.storage.locationUri.fold("")(path))

  private def partitionsIn(value: Any): Seq[CatalogTablePartition] = value match {
    case one: CatalogTablePartition => Seq(one)
    case many: IterableOnce[_] => many.iterator.flatMap(partitionsIn).toSeq
  }

  private def locationOf(table: CatalogTable, partition: CatalogTablePartition): String =
    path(partition.storage.locationUri.getOrElse {
      ExternalCatalogUtils.generatePartitionPath(partition.spec, table.partitionColumnNames, new Path(table.location)).toUri
    })

  private def elsewhere(table: CatalogTable, partitions: Seq[CatalogTablePartition]): Seq[String] =
    partitions.map(locationOf(table, _)).filterNot(holds(path(table.location), _))

  /** `toTable` makes the sink's log in the table's folder before there is any plan that says so. */
  private def isStreamsTarget: Boolean =
    StackWalker.getInstance.walk(_.anyMatch { frame =>
      frame.getClassName.endsWith(".DataStreamWriter") && frame.getMethodName == "toTable"
    })

  private def about(function: CatalogFunction) = s"function ${function.identifier.unquotedString}"

  private def inSql(function: CatalogFunction): Option[SQLFunction] =
    Option.when(function.isUserDefinedFunction)(SQLFunction.fromCatalogFunction(function, CatalystSqlParser))
}
