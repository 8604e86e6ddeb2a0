// out[r, i] = x[r, sources[i]], or *fill where that source is negative, for x [rows, size] and `width` sources.
// `count` is the size of out.
KERNEL unfold(const T* __restrict__ x, const i64* __restrict__ sources, const T* __restrict__ fill,
              T* __restrict__ out, i64 count, i64 size, i64 width) {
  for (i64 element = thread_in_grid(); element < count; element += threads_in_grid()) {
    const i64 source = sources[element % width];
    out[element] = source < 0 ? *fill : x[element / width * size + source];
  }
}
