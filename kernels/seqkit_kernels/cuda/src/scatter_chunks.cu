// chunks[c, :] = the sum of the rows order[c * CHUNK : (c + 1) * CHUNK], if they all have one id. See scatter_add.cu.
KERNEL scatter_chunks(const T* __restrict__ rows, const i64* __restrict__ ids, const i64* __restrict__ order,
                      Total* __restrict__ chunks, i64 count, i64 width) {
  for (i64 element = thread_in_grid(); element < count / CHUNK * width; element += threads_in_grid()) {
    const i64 *own = order + element / width * CHUNK, column = element % width;
    if (ids[own[0]] != ids[own[CHUNK - 1]]) continue;
    Total total = 0;
#pragma unroll 8
    for (int i = 0; i < CHUNK; ++i) total += rows[own[i] * width + column];
    chunks[element] = total;
  }
}
