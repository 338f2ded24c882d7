"""Our own routes over HTTP."""
