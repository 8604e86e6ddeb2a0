// The sequence-wise path: a block takes one sequence through all its steps, and then the next that falls to it.
// Weights, memories and scratch stay on chip as far as they fit, and blocks never wait for each other.
KERNEL sequence_loop(const i64* __restrict__ ranked, i64 count, i64 reverse, $parameters) {
  $weights
  for (i64 rank = blockIdx.x; rank < count; rank += gridDim.x) {
    const Ranked own(ranked, rank);
    Place at = own.at(0, reverse, blockIdx.x);
    $load_memories
    __syncthreads();
    for (i64 step = 0; step < own.length; ++step) {
      at = own.at(step, reverse, blockIdx.x);
      $step
    }
    $store_memories
  }
}
