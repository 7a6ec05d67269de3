"""Schemas, codecs and their stored forms."""
