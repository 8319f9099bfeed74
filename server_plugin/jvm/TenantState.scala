package org.apache.spark.sparkloom

import java.util.concurrent.ConcurrentHashMap

import org.apache.spark.sql.SparkSession
import org.apache.spark.sql.catalyst.catalog._
import org.apache.spark.sql.execution.CacheManager

/**
 * Gives a confined session, in place of what all sessions share, its tenant's own global views and table cache, and
 * a guard around the catalog. Its clones inherit them.
 */
private object TenantState {
  private val caches = new ConcurrentHashMap[String, CacheManager]
  private val globalViews = new ConcurrentHashMap[String, GlobalTempViewManager]

  def install(session: SparkSession, confinement: Confinement): Unit = {
    val shared = session.sharedState
    if (!shared.externalCatalog.isInstanceOf[Guarded]) {
      val name = confinement.tenant.name
      // What is lazy must be made before it is copied.
      val (catalog, _, _) = (shared.externalCatalog, shared.globalTempViewManager, shared.streamingQueryStatusListener)
      val own = Reflection.shallowCopy(shared)
      Reflection.set(own, "externalCatalog", new Guarded(new GuardedCatalog(confinement, catalog), catalog.unwrapped))
      Reflection.set(own, "cacheManager", caches.computeIfAbsent(name, _ => new CacheManager))
      val views = globalViews.computeIfAbsent(name, _ => new GlobalViews(shared.globalTempDB))
      Reflection.set(own, "globalTempViewManager", views)
      Reflection.set(session, "sharedState", own)
    }
    // The session's catalog may have looked at the shared ones already.
    Reflection.set(session.sessionState.catalog, "externalCatalog", session.sharedState.externalCatalog)
    Reflection.set(session.sessionState.catalog, "globalTempViewManager", session.sharedState.globalTempViewManager)
  }

  def catalogOf(session: SparkSession): GuardedCatalog = session.sharedState.externalCatalog.asInstanceOf[Guarded].guard

  // Spark casts `unwrapped` to reach Hive's client.
  private class Guarded(val guard: GuardedCatalog, override val unwrapped: ExternalCatalog)
      extends ExternalCatalogWithListener(guard.proxy)

  private class GlobalViews(database: String) extends GlobalTempViewManager(database) {
    override def create(name: String, view: TemporaryViewRelation, replace: Boolean): Unit = {
      change()
      super.create(name, view, replace)
    }

    override def remove(name: String): Boolean = {
      change()
      super.remove(name)
    }

    private def change(): Unit = Confinement.active.foreach(_.askOnce("change", "Changing a global temporary view"))
  }
}
