import time


def seconds(call, least=0.02):
    """The mean time of one call, repeated for at least `least` seconds."""
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < least or not count:
        call()
        count += 1
    return elapsed / count


def fastest(call, rounds=5):
    call()
    return min(seconds(call) for _ in range(rounds))


def duration(time):
    scale, unit = next(
        (pair for pair in ((1, "s"), (1e-3, "ms"), (1e-6, "µs")) if time >= 0.9995 * pair[0]), (1e-9, "ns")
    )
    return f"{time / scale:.3g} {unit}"
