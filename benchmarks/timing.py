import math
import statistics


def with_room(function):
    return function()


# CPython allocates its stack in 16 KiB chunks, and maps and unmaps one each time a call crosses
# their border. Where that border falls is luck, and worth 10% of a small step either way. One huge
# frame gets a chunk with room for all that follow it.
with_room.__code__ = with_room.__code__.replace(co_stacksize=2**17)


def interleave(contenders, rounds):
    """Each contender's timings. They take turns, in alternating order, after one warm-up round."""
    times = [[] for _ in contenders]
    for number in range(rounds + 1):
        for index in range(len(contenders))[:: 1 if number % 2 else -1]:
            times[index].append(with_room(contenders[index]))
    return [series[1:] for series in times]


def ratio(ours, theirs):
    ratios = sorted(a / b for a, b in zip(ours, theirs, strict=True))
    # The order statistics that hold the median with 95% confidence, whatever the distribution.
    margin = max(int(len(ratios) / 2 - 0.98 * math.sqrt(len(ratios))), 0)
    return f"{statistics.median(ratios):.3f} ({ratios[margin]:.3f} to {ratios[-1 - margin]:.3f})"


def duration(times):
    seconds = statistics.median(times)
    return f"{seconds * 1e3:.1f} ms" if seconds > 1e-3 else f"{seconds * 1e6:.1f} µs"
