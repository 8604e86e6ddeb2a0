// Probabilities as float64 logarithms. Shifting by at least LOWEST keeps minus infinity from making NaN.
constexpr double LOWEST = -1e300;

INLINE double never() { return lowest<double>(); }
INLINE double at_least(double x, double bound) { return x < bound ? bound : x; }

// log(exp(term(0)) + ... + exp(term(count - 1)))
template <class Term> INLINE double log_sum(i64 count, Term term) {
  double top = LOWEST, total = 0;
  for (i64 i = 0; i < count; ++i) top = at_least(top, term(i));
  for (i64 i = 0; i < count; ++i) total += exp(term(i) - top);
  return top + log(total);
}
