"""The server's ownership of the service's memory."""
