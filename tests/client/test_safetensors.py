"""The client's codec, against the safetensors library."""

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from hotloop_client import _safetensors

pytestmark = pytest.mark.host_independent

DTYPES = st.sampled_from(["?", "i1", "u2", "i4", "u8", "i8", "f4", "f8", ">f4", ">i8"])


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(arrays(DTYPES, array_shapes(min_dims=0, min_side=0, max_side=3)), max_size=4))
def test_the_codec_agrees_with_the_safetensors_library(values):
    named = {str(i): x.T for i, x in enumerate(values)}
    plain = {key: x.astype(x.dtype.newbyteorder("<"), order="C") for key, x in named.items()}
    theirs = safetensors.numpy.load(_safetensors.encode(named, {"steps": "1"}))
    ours = _safetensors.decode(safetensors.numpy.save(plain))
    for key, array in plain.items():
        np.testing.assert_array_equal(theirs[key], array, strict=True)
        np.testing.assert_array_equal(ours[key], array, strict=True)


def test_a_cut_reply_is_an_error():
    body = safetensors.numpy.save({"a": np.ones(3)})
    for length in range(len(body)):
        with pytest.raises(ValueError):
            _safetensors.decode(body[:length])
