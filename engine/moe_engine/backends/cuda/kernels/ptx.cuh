// The instructions that CUDA C++ does not expose without the toolkit's headers.
#pragma once
#include "exact.h"

namespace moe {

#define INFINITY __int_as_float(0x7f800000)

MOE_INLINE u8* dynamic_shared() {
    extern __shared__ uint4 memory[];
    return (u8*)memory;
}

MOE_INLINE void assume_global(const void* p) { __builtin_assume(__isGlobal(p)); }
MOE_INLINE void prefetch(const void* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }

// The same value, which the compiler must now keep in a register instead of working it out again
// in every round of a loop. The whole warp must take part.
MOE_INLINE u32 kept(u32 value) { return __shfl_sync(~0u, value, threadIdx.x % 32); }

template <class T>
MOE_INLINE const T* kept(const T* global) {
    const u64 address = __cvta_generic_to_global(global);
    return (const T*)__cvta_global_to_generic(__shfl_sync(~0u, address, threadIdx.x % 32));
}

MOE_INLINE u64 nanoseconds() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

// Reads pinned RAM past every cache, since the host may have changed it.
MOE_INLINE uint4 load_fresh(const uint4* p) {
    uint4 v;
    asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(p));
    return v;
}

// Whoever sees this addition through `load_acquire` also sees what was written before it.
MOE_INLINE void add_release(u32* counter, u32 value) {
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

// The same, which also gives what the counter held before.
MOE_INLINE u32 fetch_add_release(u32* counter, u32 value) {
    u32 before;
    asm volatile("atom.release.gpu.global.add.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(counter), "r"(value)
                 : "memory");
    return before;
}

MOE_INLINE u32 load_acquire(const u32* counter) {
    u32 value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
    return value;
}

MOE_INLINE void nap() { asm volatile("nanosleep.u32 100;"); }

MOE_INLINE u32 two_halves(float low, float high) {
#if __CUDA_ARCH__ >= 800 && !defined(AS_TURING)
    u32 both;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
#else
    return to_half(low) | u32(to_half(high)) << 16;
#endif
}

MOE_INLINE u32 subtract_halves(u32 a, u32 b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

MOE_INLINE u32 multiply_halves(u32 a, u32 b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// Within 2 ulp, and 0 where it would be subnormal. It is exactly 1 for 0.
MOE_INLINE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Of an 8x8 matrix of halves, by a whole warp. Lane l holds columns 2 * (l % 4) and the next of row
// l / 4.
MOE_INLINE u32 transposed(u32 m) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(m));
    return m;
}

// Four 8x8 matrices of halves from shared memory. Lane l names row l % 8 of matrix l / 8.
MOE_INLINE void load_matrices(u32 (&m)[4], const u16* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(u32(__cvta_generic_to_shared(row)))
                 : "memory");
}

MOE_INLINE void load_matrices_transposed(u32 (&m)[4], const u16* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(u32(__cvta_generic_to_shared(row)))
                 : "memory");
}

// c[16x8] += a[16x16] b[16x8], by a whole warp. Lane l holds columns 2 * (l % 4) and the next of
// c's rows l / 4 and l / 4 + 8.
MOE_INLINE void multiply_add(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800 && !defined(AS_TURING)
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    for (int i = 0; i < 2; i++)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
            "{%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(i ? b1 : b0));
#endif
}

#if __CUDA_ARCH__ >= 800 && !defined(AS_TURING)
constexpr bool HAS_BFLOATS = true;
#else
constexpr bool HAS_BFLOATS = false;
#endif

// c[16x8] += a[16x8] b[8x8] in bfloat16, where HAS_BFLOATS. A lane has two values of c in each of
// its `upper` and `lower` rows.
MOE_INLINE void multiply_add_bfloats(float* upper, float* lower, const u32 (&a)[2], u32 b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
        "{%0, %1, %2, %3};"
        : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
        : "r"(a[0]), "r"(a[1]), "r"(b));
}

// c[16x8] += a[16x16] b[16x8] in signed bytes. Lane l holds depths 4 * (l % 4) to the third after:
// of a's rows l / 4 (`upper`) and l / 4 + 8 (`lower`), and of b's column l / 4. c is as above.
MOE_INLINE void multiply_add_bytes(int (&c)[4], u32 upper, u32 lower, u32 b) {
#if __CUDA_ARCH__ >= 800 && !defined(AS_TURING)
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
        "{%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(upper), "r"(lower), "r"(b));
#else
    for (int i = 0; i < 2; i++)
        asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+r"(c[2 * i]), "+r"(c[2 * i + 1])
            : "r"(i ? lower : upper), "r"(b));
#endif
}

// Two of those at once.
MOE_INLINE void multiply_add_bytes(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800 && !defined(AS_TURING)
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    multiply_add_bytes(c, a[0], a[1], b0);
    multiply_add_bytes(c, a[2], a[3], b1);
#endif
}

// Copies 16 bytes from global to shared memory. They are there after this thread's `finish_copies`.
MOE_INLINE void start_copy(void* to, const void* from) {
#if __CUDA_ARCH__ >= 800 && !defined(AS_TURING)
    asm volatile(
        "cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(u32(__cvta_generic_to_shared(to))),
        "l"(__cvta_generic_to_global(from))
        : "memory");
#else
    *(uint4*)to = *(const uint4*)from;
#endif
}

MOE_INLINE void finish_copies() {
#if __CUDA_ARCH__ >= 800 && !defined(AS_TURING)
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

}  // namespace moe
