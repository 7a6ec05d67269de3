"""Which files a location stands for: listings, partitions, splits and side files."""
