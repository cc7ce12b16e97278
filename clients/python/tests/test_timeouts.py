"""Every number that may be given as a timeout, wherever one is taken."""

import math
import sys
from datetime import timedelta
from decimal import Decimal

import numpy as np
import pytest

import tensorsplice as ts
from harness import noise, same
from tensorsplice import ops

LONG = [29 * 86400, 1e8, 1e10, sys.maxsize, 1e300, 10**400, math.inf, np.float32(1e6), Decimal(600)]


def each_use(client, **options):
    """A unary call, a pipeline and Describe."""
    return [
        lambda: client.concat([[1]], **options),
        lambda: list(client.pipeline([ops.concat([[1]], **options)])),
        lambda: client.describe(**options),
    ]


@pytest.mark.parametrize("seconds", LONG, ids=lambda seconds: repr(seconds)[:20])
def test_a_long_timeout_lets_a_call_finish(connect, server, proxy_to, seconds):
    # The call's own timeout must override the client's.
    impatient = connect(server, timeout=0)
    for use in each_use(connect(server, timeout=seconds)) + each_use(impatient, timeout=seconds):
        use()
    assert impatient.healthy(timeout=seconds)

    proxy, x = proxy_to(server), noise(5 << 20)
    proxy.cuts["up"] = [1 << 20]
    same(connect(proxy, timeout=seconds, retry_for=seconds).concat([x]), x)
    assert proxy.cuts["up"] == []


@pytest.mark.parametrize("seconds", [0, -1, -1e10, -(10**400), -math.inf], ids=range(5))
def test_a_timeout_of_zero_or_less_has_passed(connect, server, client, seconds):
    for use in each_use(connect(server, timeout=seconds)) + each_use(client, timeout=seconds):
        with pytest.raises(ts.DeadlineExceeded):
            use()
    assert not client.healthy(timeout=seconds)


@pytest.mark.parametrize(
    ("value", "refusal"), [(math.nan, ValueError), ("2", TypeError), (timedelta(1), TypeError)]
)
def test_what_is_not_a_number_of_seconds_is_refused(connect, server, client, value, refusal):
    for name in ("timeout", "retry_for"):
        with pytest.raises(refusal, match=f"{name} must be in seconds"):
            connect(server, **{name: value})
    for use in [*each_use(client, timeout=value), lambda: client.healthy(timeout=value)]:
        with pytest.raises(refusal, match="timeout must be in seconds"):
            use()
