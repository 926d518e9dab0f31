"""JAX's part in a bridge, as its caller and as its callee."""
