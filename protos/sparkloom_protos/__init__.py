"""What client and server share: the messages, the rules for their values, and the errors."""

__version__ = "0.3.0"

# Raised only for a change that an older peer would misread; new fields do not need it.
PROTOCOL_VERSION = 1
