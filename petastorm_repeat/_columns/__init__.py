"""Blocks of columns, and the forms that their values take."""
