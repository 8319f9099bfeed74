package org.apache.spark.sparkloom

import java.lang.reflect.{Field, InvocationTargetException, Modifier}

import javassist.util.proxy.{MethodFilter, ProxyFactory}
import org.objenesis.ObjenesisStd

/** For the seams that Spark does not offer, or that differ between its versions. A missing field throws. */
private object Reflection {
  /** `handle` is given each call's method and arguments, and the means to make that call on `target`. */
  def around[T](interface: Class[T], target: T)(handle: (String, Seq[AnyRef], Seq[AnyRef] => AnyRef) => AnyRef): T = {
    // Java's own proxies would wrap Spark's exceptions, which Scala does not declare.
    val factory = new ProxyFactory
    factory.setSuperclass(classOf[StandIn])
    factory.setInterfaces(Array(interface))
    factory.setFilter(Delegated)
    interface.cast(factory.create(Array.empty, Array.empty, { (_, method, _, arguments) =>
      def proceed(chosen: Seq[AnyRef]) =
        try method.invoke(target, chosen: _*)
        catch { case error: InvocationTargetException => throw error.getCause }
      handle(method.getName, arguments.toSeq, proceed)
    }))
  }

  private val Delegated: MethodFilter = _.getDeclaringClass.isInterface

  def set(target: AnyRef, name: String, value: AnyRef): Unit = {
    val field = fields(target).find(_.getName == name).getOrElse {
      throw Coordinator.failure("SetupError", s"This Spark cannot confine tenants: its ${target.getClass} has no $name.")
    }
    field.set(target, value)
  }

  def shallowCopy[T <: AnyRef](original: T): T = {
    val copy = new ObjenesisStd().newInstance(original.getClass)
    for (field <- fields(original)) field.set(copy, field.get(original))
    copy
  }

  private def fields(target: AnyRef): Seq[Field] =
    Seq
      .unfold[Class[_], Class[_]](target.getClass)(each => Option(each).map(_ -> each.getSuperclass))
      .flatMap(_.getDeclaredFields)
      .filter(field => !Modifier.isStatic(field.getModifiers) && field.trySetAccessible())
}

/** A proxy is defined in the package of its superclass. */
private class StandIn
