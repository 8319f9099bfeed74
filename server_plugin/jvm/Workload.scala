package org.apache.spark.sparkloom

import scala.jdk.CollectionConverters._
import scala.util.Try

import org.apache.spark.SparkContext
import org.apache.spark.scheduler.{Pool, Schedulable, TaskSetManager}
import org.apache.spark.sql.connect.service.SessionHolder

/** Whose work runs on the cluster: what Spark's scheduler and UI are told, and what admission is. */
private object Workload {
  private val PoolSetting = "spark.scheduler.pool"
  private val Admitted = "sparkloom.admitted"

  def choosePool(caller: SessionHolder, forced: Boolean): Unit =
    if (forced || caller.session.conf.getOption(PoolSetting).isEmpty) {
      caller.session.conf.set(PoolSetting, s"sparkloom-${caller.userId}")
    }

  /** Names the Spark jobs that the calling thread goes on to start. */
  def label(text: String, caller: SessionHolder): Unit = {
    val context = caller.session.sparkContext
    context.setJobDescription(text)
    context.setCallSite(text)
    context.setLocalProperty(Admitted, if (caller.userId == Identity.OwnUser) "true" else null)
  }

  /** `queries` counts the stages that did not come through the queue, and `starved` those that get no slot. */
  def state: Map[String, Int] = {
    val found = SparkContext.getActive.flatMap { context =>
      Try((
        context.maxNumConcurrentTasks(context.resourceProfileManager.defaultResourceProfile),
        stagesIn(context.taskScheduler.rootPool))).toOption
    }
    val (slots, stages) = found.getOrElse((0, Nil))
    val queries = stages.filterNot(stage => Option(stage.taskSet.properties).exists(_.getProperty(Admitted) != null))
    val busy = stages.map(_.runningTasks).sum
    val starved = queries.count(busy >= slots && _.runningTasks == 0)
    Map("slots" -> slots, "busy" -> busy, "queries" -> queries.size, "starved" -> starved)
  }

  private def stagesIn(entry: Schedulable): Seq[TaskSetManager] = entry match {
    case pool: Pool => pool.schedulableQueue.asScala.toSeq.flatMap(stagesIn)
    case stage: TaskSetManager => Seq(stage)
  }
}
