"""Reads, filters, mixes, decodes and transforms blocks ahead of the consumer. Knows no framework."""
