apiVersion: v2
name: sparkloom
description: A Sparkloom server with its own Spark executors, or a gateway before a Spark Connect server.
version: 0.3.0
