"""Samples that are made of several stored rows. An order counts them, and knows no more of them."""
