"""The application that `gatepost demo` serves."""
