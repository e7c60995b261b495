import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from edgeproof.worker import protocol

ARRAYS = npst.arrays(
    npst.integer_dtypes() | npst.floating_dtypes() | npst.boolean_dtypes(), npst.array_shapes(min_dims=0, min_side=0)
)


def framed(message):
    stream = io.BytesIO()
    protocol.send(stream, message)
    return stream.getvalue()


@given(st.lists(ARRAYS, max_size=3), st.text(), st.binary(max_size=40))
def test_a_message_survives_the_trip_behind_any_noise(arrays, text, noise):
    sent = [array.T for array in arrays]
    message = protocol.receive(io.BytesIO(noise + framed({"arrays": sent, "text": text})))
    assert message["text"] == text
    for before, after in zip(sent, message["arrays"], strict=True):
        np.testing.assert_array_equal(after, before, strict=True)


def test_a_frame_cut_anywhere_closes_the_channel():
    frame = framed({"array": np.arange(3)})
    for length in range(len(frame)):
        with pytest.raises(protocol.Closed):
            protocol.receive(io.BytesIO(frame[:length]))


@pytest.mark.parametrize(("dtype", "shape"), [("O", [1]), ("<f4", [1000])])
def test_a_frame_cannot_hold_objects_or_reach_beyond_itself(dtype, shape):
    text = json.dumps({"x": {"$array": 0, "dtype": dtype, "shape": shape}}).encode()
    with pytest.raises(protocol.Closed):
        protocol.receive(io.BytesIO(protocol.MARKER + protocol.LENGTHS.pack(len(text), 8) + text + bytes(8)))
