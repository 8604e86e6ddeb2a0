// A function for each instruction of a formula, with the same results as on the CPU: integers wrap, division
// floors, and no value is undefined. Then the ways of reducing.
template <class E> constexpr bool FLOATING = false;
template <> constexpr bool FLOATING<float> = true;
template <> constexpr bool FLOATING<double> = true;
template <class E> constexpr bool BOOLEAN = false;
template <> constexpr bool BOOLEAN<bool> = true;
template <class E> constexpr bool SIGNED = E(-1) < E(0);

template <class E> INLINE E highest() {
  if constexpr (FLOATING<E>) return E(__longlong_as_double(0x7ff0000000000000LL));
  else return E(~0ULL >> (64 - 8 * sizeof(E) + SIGNED<E>));
}
template <class E> INLINE E lowest() {
  if constexpr (FLOATING<E>) return -highest<E>();
  else return SIGNED<E> ? E(~u64(highest<E>())) : E(0);
}

// Floats saturate on becoming integers, and NaN becomes 0.
template <class To, class From> INLINE To op_cast(From x) {
  if constexpr (FLOATING<From> && !FLOATING<To> && !BOOLEAN<To>)
    return x != x ? To(0) : x >= From(highest<To>()) ? highest<To>() : x <= From(lowest<To>()) ? lowest<To>() : To(x);
  else return To(x);
}

#define WRAPPING(name, symbol) \
  template <class E> INLINE E name(E a, E b) { \
    if constexpr (FLOATING<E>) return a symbol b; \
    else return E(u64(a) symbol u64(b)); \
  }
WRAPPING(op_add, +)
WRAPPING(op_sub, -)
WRAPPING(op_mul, *)

template <class E> INLINE E op_div(E a, E b) { return a / b; }
template <class E> INLINE E op_and(E a, E b) { return a & b; }
template <class E> INLINE E op_or(E a, E b) { return a | b; }
template <class E> INLINE E op_xor(E a, E b) { return a ^ b; }
template <class E> INLINE E op_not(E x) { return x ^ E(-1); }
template <class E> INLINE bool op_lt(E a, E b) { return a < b; }
template <class E> INLINE bool op_le(E a, E b) { return a <= b; }
template <class E> INLINE bool op_eq(E a, E b) { return a == b; }
template <class E> INLINE bool op_ne(E a, E b) { return a != b; }
template <class E> INLINE E op_select(bool condition, E a, E b) { return condition ? a : b; }
template <class E> INLINE E op_max(E a, E b) { return b != b || a < b ? b : a; }
template <class E> INLINE E op_min(E a, E b) { return b != b || b < a ? b : a; }
template <class E> INLINE E op_exp(E x) { return exp(x); }
template <class E> INLINE E op_fma(E a, E b, E c) { return fma(a, b, c); }
template <class E> INLINE E op_log(E x) { return log(x); }
template <class E> INLINE E op_sqrt(E x) { return sqrt(x); }
template <class E> INLINE E op_tanh(E x) { return tanh(x); }
template <class E> INLINE E op_expm1(E x) { return expm1(x); }
template <class E> INLINE E op_log1p(E x) { return log1p(x); }
template <class E> INLINE E op_sin(E x) { return sin(x); }
template <class E> INLINE E op_cos(E x) { return cos(x); }
template <class E> INLINE E op_erf(E x) { return erf(x); }
template <class E> INLINE E op_cast_like(E x, E) { return x; }

template <class E> INLINE E op_normal_cdf(E x) {
  if constexpr (sizeof(E) == 4) return normcdff(x);
  else return normcdf(x);
}

// An exact division has a branch, which would keep the gates of a cell from overlapping.
template <class E> INLINE E op_sigmoid(E x) {
  if constexpr (sizeof(E) == 4) return __fdividef(1, 1 + exp(-x));
  else return 1 / (1 + exp(-x));
}

template <class E> INLINE E op_neg(E x) {
  if constexpr (FLOATING<E>) return -x;
  else return op_sub(E(0), x);
}
template <class E> INLINE E op_abs(E x) {
  if constexpr (FLOATING<E>) return fabs(x);
  else return x < E(0) ? op_neg(x) : x;
}

template <class E> INLINE bool shift_fits(E count) { return u64(count) < 8 * sizeof(E); }
template <class E> INLINE E op_shl(E x, E count) { return shift_fits(count) ? E(u64(x) << count) : E(0); }
template <class E> INLINE E op_shr(E x, E count) { return shift_fits(count) ? E(x >> count) : x < E(0) ? E(-1) : E(0); }

// Integer division by 0 gives 0 for both, as in NumPy.
template <class E> struct Division { E quotient, remainder; };
template <class E> INLINE Division<E> divide(E a, E b) {
  E quotient, remainder;
  if constexpr (FLOATING<E>) {
    remainder = fmod(a, b);
    quotient = b == 0 ? a / b : rint((a - remainder) / b);
  } else {
    if (b == 0) return {0, 0};
    if (SIGNED<E> && b == E(-1)) return {op_neg(a), 0};
    quotient = a / b, remainder = a % b;
  }
  if (remainder != 0 && (remainder < E(0)) != (b < E(0))) return {E(quotient - 1), E(remainder + b)};
  return {quotient, remainder};
}
template <class E> INLINE E op_floordiv(E a, E b) { return divide(a, b).quotient; }
template <class E> INLINE E op_mod(E a, E b) { return divide(a, b).remainder; }

template <class E> INLINE E op_pow(E base, E exponent) {
  if constexpr (FLOATING<E>) return pow(base, exponent);
  else {
    if (exponent < E(0) && op_abs(base) != 1) return 0;
    E result = 1;
    for (u64 bits = u64(exponent); bits; bits >>= 1, base = op_mul(base, base))
      if (bits & 1) result = op_mul(result, base);
    return result;
  }
}

enum Kind { SUM, MAX, MIN, FIRST, LAST, NORM };

template <int HOW, class E> INLINE E neutral() { return HOW == MAX ? lowest<E>() : HOW == MIN ? highest<E>() : E(0); }

template <int HOW, class E> INLINE E combine(E earlier, E later) {
  if constexpr (HOW == SUM || HOW == NORM) return op_add(earlier, later);
  else return HOW == MAX ? op_max(earlier, later) : HOW == MIN ? op_min(earlier, later) : HOW == FIRST ? earlier : later;
}

// Moves `sum` into `total`, and leaves behind what did not fit.
template <class E> INLINE void carry(E& total, E& sum) {
  const E before = total;
  total += sum;
  sum = fabs(total) < highest<E>() ? sum - (total - before) : E(0);
}

// `x` as the lane with index `ours ^ mask` has it. The whole warp must ask.
template <class E> INLINE E from_lane(E x, int mask) {
  if constexpr (sizeof(E) < 4) return E(__shfl_xor_sync(WHOLE_WARP, int(x), mask));
  else return __shfl_xor_sync(WHOLE_WARP, x, mask);
}

// All 32 lanes' values combined, by a fixed tree.
template <int HOW, class E> INLINE E across_warp(E x) {
#pragma unroll
  for (int mask = WARP / 2; mask; mask /= 2) x = combine<HOW>(x, from_lane(x, mask));
  return x;
}
