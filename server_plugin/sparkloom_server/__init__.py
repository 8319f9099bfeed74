"""The Sparkloom server: a coordinator on the Spark driver, and the work it sends to executors."""
