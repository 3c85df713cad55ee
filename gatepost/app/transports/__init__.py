"""The transports that parse requests and pass them to the dispatcher: streamable HTTP and stdio."""
