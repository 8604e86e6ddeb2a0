// out[r, :] = table[ids[r], :], for ids that are known to be in range; `count` is the size of out.
KERNEL gather(const T* __restrict__ table, const i64* __restrict__ ids, T* __restrict__ out, i64 count, i64 width) {
  for (i64 element = thread_in_grid(); element < count; element += threads_in_grid())
    out[element] = table[ids[element / width] * width + element % width];
}
