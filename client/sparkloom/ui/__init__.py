"""The web console, which `sparkloom ui` serves."""
