import gc

import pytest

from netbuilder.runtime.collector import collector_paused


@pytest.mark.parametrize("is_enabled", [False, True])
def test_the_collector_is_left_as_it_was_found(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        with pytest.raises(KeyError), collector_paused():
            with collector_paused():
                pass
            assert not gc.isenabled()
            raise KeyError
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
