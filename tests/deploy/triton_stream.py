"""Sends `ranking` requests on one tritonclient stream, and checks every reply.

It runs in tritonclient's own environment: triton_stream.py ADDRESS TABLES COUNT SECONDS
"""

import queue
import sys
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

CANDIDATES = 500


def main(address, tables, count, seconds):
    rng, replies = np.random.default_rng(1), queue.Queue()
    item, author = (np.load(tables / f"{name}.npy") for name in ("item", "author"))
    user = rng.standard_normal((1, 200)).astype(np.float16)
    cross = rng.standard_normal((CANDIDATES, 13)).astype(np.float16)
    items, authors = rng.integers(len(author), size=(2, CANDIDATES))
    expected = np.concatenate([user.repeat(CANDIDATES, 0), item[items], author[authors], cross], 1)
    inputs = []
    arrays = {"user": user, "item_ids": items, "author_ids": authors, "cross": cross}
    for name, array in arrays.items():
        given = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
        inputs.append(given.set_data_from_numpy(array))

    def check(result, error):
        replies.put(error or np.array_equal(result.as_numpy("features"), expected))

    with triton.InferenceServerClient(address) as client:
        client.start_stream(check, stream_timeout=seconds)
        for _ in range(count):
            client.async_stream_infer("ranking", inputs)
        for number in range(count):
            reply = replies.get(timeout=2 * seconds)
            assert reply is True, f"after {number} right replies: {reply}"


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
