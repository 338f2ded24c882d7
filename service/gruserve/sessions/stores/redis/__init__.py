"""Sessions in Redis or Valkey: one server, a primary that Sentinel names, or a cluster."""
