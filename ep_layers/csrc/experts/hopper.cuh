// Wrappers of the instructions that the GEMMs need from sm_90a. Shared memory is addressed by
// 32-bit offsets.
#pragma once

#include <cuda.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "../common/ptx.cuh"

namespace ep::experts {

// A value that all lanes have already, in a form from which the compiler can tell that.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

__device__ inline bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

template <int kCount>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

__device__ inline int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

__device__ inline int cluster_size() {
  int size;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}

__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// `barrier` is the warpgroup's own, and not 0.
__device__ inline void warpgroup_sync(int barrier) {
  asm volatile("bar.sync %0, 128;" ::"r"(barrier) : "memory");
}

// The same place in another block of the cluster.
__device__ inline uint32_t in_block(uint32_t address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

__device__ inline void init_barrier(uint32_t barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}

// Waits only for this cluster's own work, so it needs no deadline.
__device__ inline void wait_barrier(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; "
      "@!p bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// For data that another block has stored.
__device__ inline void wait_barrier_in_cluster(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], "
      "%1; "
      "@!p bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// The barrier may be in any block of the cluster.
__device__ inline void arrive(uint32_t barrier, bool condition = true) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::
          "r"(barrier),
      "r"(int{condition})
      : "memory");
}

__device__ inline void arrive_expecting(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier),
               "r"(bytes)
               : "memory");
}

// Stores into another block, and counts the 16 bytes on a barrier there.
__device__ inline void send(uint32_t address, uint4 value, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
      "[%0], {%1, %2, %3, %4}, [%5];" ::"r"(address),
      "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(barrier)
      : "memory");
}

__device__ inline uint4 load_shared(uint32_t address) {
  uint4 value;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(address)
               : "memory");
  return value;
}

__device__ inline void store_shared(uint32_t address, uint4 value) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w)
               : "memory");
}

__device__ inline void store_shared(uint32_t address, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

// Four 8 × 8 matrices from accumulator layout. Lane l gives the address of row l % 8 of matrix l
// / 8.
template <bool kTransposes>
__device__ void store_matrices(uint32_t address, const uint32_t* values) {
  if constexpr (kTransposes) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
        "r"(values[0]), "r"(values[1]), "r"(values[2]), "r"(values[3])
        : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(values[0]), "r"(values[1]), "r"(values[2]), "r"(values[3])
                 : "memory");
  }
}

// One box by TMA, at coordinates that start with the innermost. With more than one of kBlocks, it
// lands in each of them, and counts on each one's barrier.
template <int kBlocks>
__device__ void load_box(uint32_t address, const CUtensorMap& map, int4 at, uint32_t barrier) {
  if constexpr (kBlocks == 1) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(address),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(address),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier),
        "h"(static_cast<uint16_t>((1 << kBlocks) - 1))
        : "memory");
  }
}

// 16 bytes, or zeros without a read.
__device__ inline void copy_async(uint32_t address, const void* source, bool reads) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(address), "l"(source),
               "r"(reads ? 16 : 0)
               : "memory");
}

// Address arithmetic that the compiler would otherwise rearrange into more instructions.
template <typename T>
__device__ void move_on(T*& pointer, int64_t bytes) {
  asm volatile("add.s64 %0, %0, %1;" : "+l"(pointer) : "l"(bytes));
}

__device__ inline const uint4* vector_at(const uint4* first, uint32_t index) {
  asm("mad.wide.u32 %0, %1, 16, %0;" : "+l"(first) : "r"(index));
  return first;
}

__device__ inline void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The next three take a condition, so that the compiler makes no branch around them.
#define EP_WRITE_IF(instruction)                                                           \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p " instruction                     \
               " [%0], {%1, %2, %3, %4}; }" ::"l"(address),                                \
               "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(int{condition}) \
               : "memory")

__device__ inline void store_if(bool condition, void* address, uint4 value) {
  EP_WRITE_IF("st.global.v4.b32");
}

// Adds eight values to those in memory, without waiting for them.
template <typename T>
__device__ void add_if(bool condition, T* address, uint4 value) {
  if constexpr (std::is_same_v<T, half>) {
    EP_WRITE_IF("red.global.add.noftz.v4.f16x2");
  } else {
    EP_WRITE_IF("red.global.add.noftz.v4.bf16x2");
  }
}

#undef EP_WRITE_IF

// Stores one or two floats, or with kAdds adds them to those in memory.
#define EP_WRITE_IF(instruction, values)                                                \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p " instruction " [%0], " values \
               "; }" ::"l"(address),                                                    \
               "f"(low), "f"(high), "r"(int{condition})                                 \
               : "memory")

template <bool kAdds>
__device__ void write_if(bool condition, float* address, float low, float high) {
  if constexpr (kAdds) {
    EP_WRITE_IF("red.global.add.v2.f32", "{%1, %2}");
  } else {
    EP_WRITE_IF("st.global.v2.f32", "{%1, %2}");
  }
}

template <bool kAdds>
__device__ void write_if(bool condition, float* address, float low) {
  const float high = 0;
  if constexpr (kAdds) {
    EP_WRITE_IF("red.global.add.f32", "%1");
  } else {
    EP_WRITE_IF("st.global.f32", "%1");
  }
}

#undef EP_WRITE_IF

__device__ inline void add_relaxed_if(bool condition, uint32_t* address, uint32_t value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p red.relaxed.gpu.global.add.u32 [%0], %1; }" ::"l"(
          address),
      "r"(value), "r"(int{condition})
      : "memory");
}

// Orders what this thread has acquired of global memory before its TMA loads.
__device__ inline void fence_proxy_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// For the last use of these bytes, which then leave the caches first.
__device__ inline void load_if(bool condition, const void* address, uint4& value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
      : "l"(address), "r"(int{condition})
      : "memory");
}

// A warpgroup's 64 × 256 sums. Lane l of warp w has, in values[4j + 2h + c], the sum for row
// 16w + 8h + l / 4 and column 8j + 2 (l % 4) + c.
struct Accumulator {
  float values[128];
};

// The two words of an operand's descriptor, for boxes of 64 × 64 elements that follow one another.
// They hold the address and the distance to the next box; and the distance to the next eight rows,
// and the 128-byte swizzle. Bytes are counted in sixteens.
__device__ inline uint32_t describe_boxes(uint32_t address) {
  return (address & 0x3ffff) / 16 | 8192 / 16 << 16;
}
constexpr uint32_t kDescribeRows = 1024 / 16 | 1 << 30;

__device__ inline void begin_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_mmas() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ inline void wait_for_earlier_mmas() {
  asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

__device__ inline void wait_for_all_mmas(Accumulator& sums) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (float& value : sums.values) asm volatile("" : "+f"(value)::"memory");  // no earlier read
}

#define EP_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define EP_16(i) EP_4(i), EP_4(i + 4), EP_4(i + 8), EP_4(i + 12)
#define EP_64(i) EP_16(i), EP_16(i + 16), EP_16(i + 32), EP_16(i + 48)
#define EP_MMA(type)                                                                              \
  asm volatile(                                                                                   \
      "{ .reg .pred p; .reg .b64 a, b; setp.ne.u32 p, %130, 0; "                                  \
      "mov.b64 a, {%128, %133}; mov.b64 b, {%129, %133}; "                                        \
      "wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type                                \
      " {"                                                                                        \
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, "     \
      "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, "     \
      "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, "     \
      "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69, "     \
      "%70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, "     \
      "%87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, " \
      "%104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, "      \
      "%118, %119, %120, %121, %122, %123, %124, %125, %126, %127"                                \
      "}, a, b, p, 1, 1, %131, %132; }"                                                           \
      : EP_64(0), EP_64(64)                                                                       \
      : "r"(a), "r"(b), "r"(int{adds}), "n"(int{kSumsRowsOfA}), "n"(int{kSumsRowsOfB}),           \
        "n"(kDescribeRows))

// Starts one MMA of depth 16. An operand's sum runs along its rows in memory, or else over them.
template <typename T, bool kSumsRowsOfA, bool kSumsRowsOfB>
__device__ __forceinline__ void start_mma(Accumulator& sums, uint32_t a, uint32_t b, bool adds) {
  float (&d)[128] = sums.values;
  if constexpr (std::is_same_v<T, half>) {
    EP_MMA("f16");
  } else {
    EP_MMA("bf16");
  }
}

#undef EP_MMA
#undef EP_64
#undef EP_16
#undef EP_4

}  // namespace ep::experts
