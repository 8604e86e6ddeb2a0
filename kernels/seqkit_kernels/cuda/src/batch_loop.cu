// The batch-wise path: the whole grid takes all running sequences through one step at a time.
//
// A step is a series of phases. In a phase of products, block b has share b % SHARES of the columns, for every
// `groups`-th sequence; in a phase of sweeps it has whole sequences. PERSISTENT runs all steps in one cooperative
// launch. Otherwise a launch is one `phase` of one step, and its end is the barrier.
//
// Other blocks write what this one reads, so only arrays that nothing writes to may be `const __restrict__`.
//
// running  how many sequences are longer than each step
KERNEL batch_loop(const i64* __restrict__ ranked, const i64* __restrict__ running, i64 reverse, i64 first_step,
                  i64 stop_step, i64 phase, $parameters) {
  const int share = blockIdx.x % SHARES, group = blockIdx.x / SHARES, groups = gridDim.x / SHARES;
  $weights
  for (i64 step = first_step; step < stop_step; ++step) {
    const i64 count = running[step], in_group = (count - group + groups - 1) / groups;
    auto place = [&](i64 rank) { return Ranked(ranked, rank).at(step, reverse, rank); };
    $step
  }
}
