// out[n, f, w] = bias[f] + the sum over channels c and then taps t of weight[f, c, t] * x[n, c, sources[t, w]],
// where a negative source reads 0. A thread takes one window and GROUP filters; `count` is the number of those.
KERNEL convolve(const T* __restrict__ x, const T* __restrict__ weight, const T* __restrict__ bias,
                const i64* __restrict__ sources, T* __restrict__ out, i64 count, i64 channels, i64 size, i64 filters,
                i64 taps, i64 windows) {
  const i64 groups = (filters + GROUP - 1) / GROUP;
  for (i64 job = thread_in_grid(); job < count; job += threads_in_grid()) {
    const i64 window = job % windows, first = job / windows % groups * GROUP, image = job / windows / groups;
    T sums[GROUP];
#pragma unroll
    for (int i = 0; i < GROUP; ++i) sums[i] = bias[lesser(first + i, filters - 1)];
    for (i64 channel = 0; channel < channels; ++channel)
      for (i64 tap = 0; tap < taps; ++tap) {
        const i64 source = sources[tap * windows + window];
        const T pixel = source < 0 ? T(0) : x[(image * channels + channel) * size + source];
#pragma unroll
        for (int i = 0; i < GROUP; ++i)
          sums[i] = fma(weight[(lesser(first + i, filters - 1) * channels + channel) * taps + tap], pixel, sums[i]);
      }
#pragma unroll
    for (int i = 0; i < GROUP; ++i)
      if (first + i < filters) out[(image * filters + first + i) * windows + window] = sums[i];
  }
}
