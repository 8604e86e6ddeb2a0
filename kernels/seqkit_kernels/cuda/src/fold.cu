// out[r, p] = the sum over taps t of x[r, t, inverse[t, p]], where that is not negative, for x [rows, taps, windows].
// `count` is the size of out [rows, size].
KERNEL fold(const T* __restrict__ x, const i64* __restrict__ inverse, T* __restrict__ out, i64 count, i64 size,
            i64 taps, i64 windows) {
  for (i64 element = thread_in_grid(); element < count; element += threads_in_grid()) {
    T total = 0;
    for (i64 tap = 0; tap < taps; ++tap)
      if (const i64 window = inverse[tap * size + element % size]; window >= 0)
        total += x[(element / size * taps + tap) * windows + window];
    out[element] = total;
  }
}
