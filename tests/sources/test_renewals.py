"""How often one request asks for new keys."""

import pyarrow.fs as pafs
import pytest

from petastorm_repeat._sources.stores.access import Store

REFUSAL = OSError("AWS Error ACCESS_DENIED during HeadObject operation")


@pytest.mark.parametrize(("has_worked", "attempts"), [(False, 3), (True, 4)])
def test_keys_that_expire_under_a_request_get_one_more_renewal(has_worked, attempts):
    store, clients = Store(pafs.LocalFileSystem(), pafs.LocalFileSystem), []

    def refused(client):
        clients.append(client)
        if has_worked:
            store._ask(lambda _: None)  # as another thread would
        raise REFUSAL

    with pytest.raises(OSError, match="ACCESS_DENIED"):
        store._ask(refused)
    assert len(set(clients)) == len(clients) == attempts
