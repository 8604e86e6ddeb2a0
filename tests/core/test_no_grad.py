"""`no_grad` holds exactly while the code that it covers runs."""

import asyncio
import contextlib
import inspect
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import seqkit as sk
from seqkit._core.mode import mode


def recording():
    return (sk.LoDTensor([1.0], requires_grad=True) * 2).requires_grad


def test_a_generator_is_covered_whenever_it_runs_and_its_caller_never():
    seen = []

    @sk.no_grad()
    def body(first):
        try:
            seen.append((recording(), (yield first)))
            with pytest.raises(KeyError):
                yield recording()
            yield recording()
            return "end"
        finally:
            seen.append(recording())

    assert inspect.isgeneratorfunction(body) and body.__name__ == "body"
    steps = body("first")
    assert (next(steps), recording()) == ("first", True)
    assert (steps.send("sent"), steps.throw(KeyError()), recording()) == (False, False, True)
    with pytest.raises(StopIteration, match="end"):
        next(steps)
    next(steps := body(0))
    steps.close()
    assert seen == [(False, "sent"), False, False] and recording()


def test_a_generator_that_a_function_returns_is_covered():
    assert list(sk.no_grad()(lambda: (recording() for _ in range(2)))()) == [False, False]


def test_a_generator_keeps_its_own_blocks_to_itself_and_sees_its_callers():
    @sk.no_grad()
    def body():
        with sk.fast_math():
            yield mode.fast
            yield mode.fast
        while True:
            yield mode.fast, recording()

    steps = body()
    assert (next(steps), mode.fast, next(steps)) == (True, False, True)
    with ThreadPoolExecutor(1) as other:
        assert other.submit(next, steps).result() == (False, False) and other.submit(recording).result()
    with sk.fast_math():
        assert (next(steps), mode.fast) == ((True, False), True)
    assert (next(steps), mode.fast, recording()) == ((False, False), False, True)


def test_coroutines_are_covered_and_the_tasks_between_them_are_not():
    async def watch():
        seen = []
        for _ in range(3):
            seen.append(recording())
            await asyncio.sleep(0)
        return seen

    @sk.no_grad()
    async def stream():
        try:
            yield await watch()
            yield await watch()
        finally:
            closing.append(recording())

    async def consume():
        whole = [(item, recording()) async for item in stream()]
        async with contextlib.aclosing(stream()) as items:
            await anext(items)
        return whole

    async def main():
        return await asyncio.gather(covered(), watch(), consume())

    covered, closing = sk.no_grad()(watch), []
    assert inspect.iscoroutinefunction(covered) and inspect.isasyncgenfunction(stream)
    assert asyncio.run(main()) == [[False] * 3, [True] * 3, [([False] * 3, True)] * 2]
    assert closing == [False, False]


def test_one_object_may_be_entered_again_by_hand_or_on_a_stack():
    off = sk.no_grad()
    with contextlib.ExitStack() as stack:
        stack.enter_context(off)
        off.__enter__()
        off.__exit__(None, None, None)
        assert not recording()
    with pytest.raises(KeyError), off:
        raise KeyError
    assert recording()


def _block():
    with sk.no_grad(), sk.fast_math():
        recording()


@sk.no_grad()
def _generator():
    yield _block()
    yield


def _recurrence():
    with (rnn := sk.DynamicRNN()).block():
        rnn.output(rnn.step_input(sk.LoDTensor([[1.0]], [1])))


@pytest.mark.parametrize("run", [_block, sk.no_grad()(_block), lambda: list(_generator()), _recurrence])
def test_an_interrupt_at_the_start_of_any_function_leaves_it_off(run):
    def interrupt(frame, event, _):
        """Not in generator expressions, where Python may swallow it."""
        if frame.f_code.co_name != "<genexpr>" and next(countdown) == 0:
            raise KeyboardInterrupt

    run()
    settings, tracer = vars(mode).copy(), sys.gettrace()
    for calls in itertools.count():
        countdown = itertools.count(-calls)
        try:
            sys.settrace(interrupt)
            run()
            break
        except KeyboardInterrupt:
            assert vars(mode) == settings  # while the traceback lives, as it does in a notebook
        finally:
            sys.settrace(tracer)
    assert calls > 10
