// Stands in for CUDA's built-ins and for the kernels' own ptx.cuh, so that the host compiler builds
// the real kernels. Blocks run one after another, and a block's threads are fibres that switch at
// barriers and shuffles.
#pragma once
#include <sched.h>
#include <time.h>

#include <cstring>
#include <utility>

#include "exact.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ static
#define __expf expf
#define __fdividef(a, b) ((a) / (b))

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct dim3 {
    unsigned x, y, z;
};

// In fibres.cpp.
extern dim3 threadIdx, blockIdx, blockDim, gridDim;
extern unsigned char* emulated_shared;
void __syncthreads();
using Deposit = unsigned long long[3];
const Deposit* exchange(const Deposit& own);  // waits for the warp; gives every lane's deposit

inline void __syncwarp() { exchange({}); }
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_system() { __threadfence(); }
inline int min(int a, int b) { return a < b ? a : b; }
inline void sincospif(float x, float* sine, float* cosine) {
    *sine = sin(M_PI * x), *cosine = cos(M_PI * x);
}

template <class T>
T atomicAdd(T* p, T value) {
    return std::exchange(*p, *p + value);
}
template <class T>
T atomicMax(T* p, T value) {
    return std::exchange(*p, *p > value ? *p : value);
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int bit) {
    Deposit own = {};
    std::memcpy(own, &value, sizeof value);
    std::memcpy(&value, exchange(own)[(threadIdx.x ^ bit) % 32], sizeof value);
    return value;
}

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
    return __shfl_xor_sync(mask, value, (threadIdx.x ^ lane) % 32);
}

inline bool __any_sync(unsigned, bool own) {
    const Deposit* lanes = exchange({own});
    for (int lane = 0; lane < 32; lane++) own |= lanes[lane][0];
    return own;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
    const unsigned long long bytes = low | (unsigned long long)high << 32;
    unsigned word = 0;
    for (int i = 0; i < 4; i++) word |= (bytes >> 8 * (choice >> 4 * i & 7) & 255) << 8 * i;
    return word;
}

inline int __dp4a(int a, int b, int total) {
    for (int i = 0; i < 32; i += 8) total += (signed char)(a >> i) * (signed char)(b >> i);
    return total;
}

namespace moe {

inline u8* dynamic_shared() { return emulated_shared; }
inline void assume_global(const void*) {}
inline void prefetch(const void*) {}
inline auto kept(auto value) { return value; }
inline uint4 load_fresh(const uint4* p) { return *p; }
inline void add_release(u32* counter, u32 value) { *counter += value; }
inline u32 fetch_add_release(u32* counter, u32 value) { return (*counter += value) - value; }
inline u32 load_acquire(const u32* counter) { return *counter; }
inline void nap() { __builtin_trap(); }  // warps run in turn, so nothing would end the wait
inline u32 two_halves(float low, float high) { return to_half(low) | u32(to_half(high)) << 16; }

inline u32 subtract_halves(u32 a, u32 b) {
    return two_halves(from_half(a) - from_half(b), from_half(a >> 16) - from_half(b >> 16));
}

inline u32 multiply_halves(u32 a, u32 b) {
    return two_halves(from_half(a) * from_half(b), from_half(a >> 16) * from_half(b >> 16));
}

inline float power_of_two(float x) { return x < -126 ? 0 : exp2f(x); }

inline u32 transposed(u32 m) {
    const Deposit* lanes = exchange({m});
    const int row = threadIdx.x % 4 * 2, column = threadIdx.x % 32 / 4;
    auto at = [&](int r) { return u32(u16(lanes[4 * r + column / 2][0] >> column % 2 * 16)); };
    return at(row) | at(row + 1) << 16;
}

inline u64 nanoseconds() {
    sched_yield();  // it is only read while waiting
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

inline void load_matrices(u32 (&m)[4], const u16* row) {
    const Deposit* rows = exchange({u64(row)});
    const int lane = threadIdx.x % 32;
    for (int i = 0; i < 4; i++) m[i] = ((const u32*)rows[8 * i + lane / 4][0])[lane % 4];
}

inline void load_matrices_transposed(u32 (&m)[4], const u16* row) {
    const Deposit* rows = exchange({u64(row)});
    const int lane = threadIdx.x % 32;
    auto at = [&](int r) { return u32(((const u16*)rows[r][0])[lane / 4]); };
    for (int i = 0; i < 4; i++)
        m[i] = at(8 * i + lane % 4 * 2) | at(8 * i + lane % 4 * 2 + 1) << 16;
}

inline void multiply_add(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    const Deposit* lanes =
        exchange({a[0] | u64(a[2]) << 32, a[1] | u64(a[3]) << 32, b0 | u64(b1) << 32});
    const int lane = threadIdx.x % 32;
    auto four = [&](int from, int word) {
        return _mm_cvtph_ps(_mm_cvtsi64_si128(lanes[from][word]));
    };
    for (int i = 0; i < 4; i++) {
        __m128 sum = {};
        for (int k = 0; k < 4; k++)
            sum += four(lane / 4 * 4 + k, i / 2) * four((lane % 4 * 2 + i % 2) * 4 + k, 2);
        c[i] += sum[0] + sum[1] + sum[2] + sum[3];
    }
}

constexpr bool HAS_BFLOATS = true;

inline void multiply_add_bfloats(float* upper, float* lower, const u32 (&a)[2], u32 b) {
    const Deposit* lanes = exchange({a[0], a[1], b});
    const int lane = threadIdx.x % 32;
    auto at = [&](int first, int word, int k) {
        return from_bits(u32(lanes[first + k / 2][word] >> k % 2 * 16) << 16);
    };
    for (int i = 0; i < 4; i++) {
        float sum = 0;
        for (int k = 0; k < 8; k++)
            sum += at(lane / 4 * 4, i / 2, k) * at((lane % 4 * 2 + i % 2) * 4, 2, k);
        (i / 2 ? lower : upper)[i % 2] += sum;
    }
}

inline void multiply_add_bytes(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    const Deposit* lanes =
        exchange({a[0] | u64(a[2]) << 32, a[1] | u64(a[3]) << 32, b0 | u64(b1) << 32});
    const int lane = threadIdx.x % 32;
    auto eight = [&](int from, int word) {
        return _mm_cvtepi8_epi16(_mm_cvtsi64_si128(lanes[from][word]));
    };
    for (int i = 0; i < 4; i++) {
        __v4si sum = {};
        for (int k = 0; k < 4; k++)
            sum += (__v4si)_mm_madd_epi16(eight(lane / 4 * 4 + k, i / 2),
                                          eight((lane % 4 * 2 + i % 2) * 4 + k, 2));
        c[i] += sum[0] + sum[1] + sum[2] + sum[3];
    }
}

inline void multiply_add_bytes(int (&c)[4], u32 upper, u32 lower, u32 b) {
    multiply_add_bytes(c, {upper, lower, 0, 0}, b, 0);
}

// A copy spoils its target at once and arrives as late as it may, so that a missing wait shows.
struct PendingCopies {
    int count;
    std::pair<void*, const void*> at[16];
};
inline PendingCopies pending_copies[1024];

inline void start_copy(void* to, const void* from) {
    PendingCopies& own = pending_copies[threadIdx.x];
    if (own.count == 16 || (u64(to) | u64(from)) % 16) __builtin_trap();
    own.at[own.count++] = {to, from};
    std::memset(to, 0xff, 16);
}

inline void finish_copies() {
    for (PendingCopies& own = pending_copies[threadIdx.x]; own.count; own.count--)
        std::memcpy(own.at[own.count - 1].first, own.at[own.count - 1].second, 16);
}

}  // namespace moe

template <class... Arguments, size_t... I>
void call_with(void (*kernel)(Arguments...), void** cells, std::index_sequence<I...>) {
    kernel(*(Arguments*)cells[I]...);
}

template <class... Arguments>
void call_with(void (*kernel)(Arguments...), void** cells) {
    call_with(kernel, cells, std::index_sequence_for<Arguments...>{});
}
