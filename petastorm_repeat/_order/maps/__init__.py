"""Index maps, one in each file: from the positions of an order to those of its parent, or to stored rows."""
