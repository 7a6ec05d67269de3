"""Values for `Reader(reader_pool=...)`. They only describe a pool: the reader makes and owns its workers."""
