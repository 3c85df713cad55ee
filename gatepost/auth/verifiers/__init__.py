"""The built-in token verifiers, with their key sets and caches."""
