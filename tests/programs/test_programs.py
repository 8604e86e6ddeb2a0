"""Generated blocks against NumPy. For a long run, set SEQKIT_PROGRAMS to a count, and SEQKIT_PROGRAMS_SEED."""

import hashlib
import itertools
import os
import re
import traceback

import hypothesis
import pytest
from hypothesis import HealthCheck, Phase

from programs.check import check
from programs.strategy import programs

COUNT, SEED = int(os.environ.get("SEQKIT_PROGRAMS", 0)), int(os.environ.get("SEQKIT_PROGRAMS_SEED", 0))
BATCHES = range(7)


def for_ten_programs(test, seed, shrink=False, **options):
    """After ten examples Hypothesis turns to slight variations of them, each of which would cost a compilation."""
    settings = hypothesis.settings(
        max_examples=10,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate] + [Phase.shrink] * shrink,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    hypothesis.seed(seed)(settings(hypothesis.given(programs(**options))(lambda program: test(program))))()


def distinct_programs(seeds):
    """`(digest, program)`. Programs that differ only in their data or lengths count as one."""
    seen = set()
    for seed in seeds:
        for_ten_programs((batch := []).append, seed)
        for program in batch:
            rows = [x.shape[not x.shared :] for x in program.tensors]
            if (digest := hashlib.sha256(repr((program.block, rows)).encode()).hexdigest()[:12]) not in seen:
                seen.add(digest)
                yield digest, program


@pytest.mark.skipif(not COUNT, reason="SEQKIT_PROGRAMS is not set")
def test_long_run(device):
    """Goes on after a failure, and reports the shortest program for each kind. With -s it lists every verdict."""
    failures, seeds = {}, (f"{SEED} {batch}" for batch in itertools.count())
    for digest, program in itertools.islice(distinct_programs(seeds), COUNT):
        try:
            verdict = "agrees" if check(program, device) else "doubtful"
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            verdict = f"FAILS in {where.name}:{where.lineno} {re.sub(r'[0-9]+', '', repr(error))[:50]}"
            failures.setdefault(verdict, []).append(f"{digest}{program}{traceback.format_exc(-3)}")
        print("\n", device, digest, verdict, end="", flush=True)
    if failures:
        pytest.fail("\n".join(f"{len(all_)} like {min(all_, key=len)}" for all_ in failures.values()), pytrace=False)
