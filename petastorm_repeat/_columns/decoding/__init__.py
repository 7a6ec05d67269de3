"""From the bytes that a codec stores to arrays and images."""
