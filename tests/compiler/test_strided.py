import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from netbuilder.compiler.strided import Strided


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.data(), st.lists(st.sampled_from([1, 2, 3, 4]), min_size=1, max_size=4))
def test_a_reshape_is_a_view_exactly_when_numpys_is(data, shape):
    whole = np.arange(np.prod(shape), dtype=np.int8)
    array = whole.reshape(shape).transpose(data.draw(st.permutations(range(len(shape)))))
    array = array[:: data.draw(st.sampled_from([1, 2]))]
    factors = data.draw(st.permutations([factor for size in array.shape for factor in {4: (2, 2)}.get(size, (size,))]))
    cut = data.draw(st.integers(0, len(factors)))
    new_shape = (*factors[:cut], int(np.prod(factors[cut:])))
    place = Strided(None, array.shape, array.strides, array.dtype).reshape(new_shape)
    assert (place is not None) == np.shares_memory(array.reshape(new_shape), whole)
    if place:
        seen = np.lib.stride_tricks.as_strided(whole, place.shape, place.strides)
        np.testing.assert_array_equal(seen, array.reshape(new_shape))
