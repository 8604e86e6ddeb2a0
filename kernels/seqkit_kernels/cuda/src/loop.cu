// A whole recurrent loop. Each team takes a group of tasks through all their steps, and then its next group.
//
// Other blocks write what this one reads, so only arrays that nothing writes to may be `const __restrict__`.
//
// schedule  the indices of the `count` sequences, longest first; then the offsets of their rows
// counters  zeros, for the teams' barriers
KERNEL loop(const i64* __restrict__ schedule, i64 count, i64 reverse, i64* counters, $parameters) {
  Team team(counters, reverse != REPLAYS);
  $weights
  for (i64 rank = team.index(); rank < count * TILES; rank += team.teams() * MEMBERS) {
    team.gather(schedule, count, rank);
    $state
    $before_steps
    {
      $start
    }
    $loop
    {
      $finish
    }
  }
}
