// What every kernel starts from. NVRTC has no standard headers.
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

// The launcher reads the parameters of the one KERNEL in a source: each is a typed pointer or an i64.
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 1)
#define INLINE __device__ __forceinline__

constexpr int WARP = 32;
constexpr unsigned WHOLE_WARP = 0xffffffffu;

template <class E> struct alignas(16) Quad { E at[4]; };

extern __shared__ Quad<float> shared_memory[];

template <class E> INLINE E* shared_at(int bytes) { return (E*)((char*)shared_memory + bytes); }
template <class E> INLINE constexpr E lesser(E a, E b) { return a < b ? a : b; }

INLINE i64 thread_in_grid() { return i64(blockIdx.x) * THREADS + threadIdx.x; }
INLINE i64 threads_in_grid() { return i64(gridDim.x) * THREADS; }
