// Wrappers of the instructions that only the FP8 kernels need.
#pragma once

#include "hopper.cuh"

namespace ep::experts {

// The same value, in a form that the compiler will not work out again in every step of a loop.
__device__ inline uint32_t keep(uint32_t value) {
  return __shfl_sync(kAllLanes, value, lane_idx());
}

// Two e4m3 values in the low 16 bits.
__device__ inline uint32_t cast_pair(float low, float high) {
  uint16_t bits;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  return bits;
}

__device__ inline uint32_t cast_four(float first, float second, float third, float fourth) {
  uint32_t bits;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; "
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(bits)
      : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return bits;
}

// Unlike fmaxf, this hides no NaN.
__device__ inline float larger(float first, float second) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(first) : "f"(second));
  return first;
}

// All ones in each byte whose highest bit is set, and zeros in the others.
__device__ inline uint32_t spread_highest_bits(uint32_t bytes) {
  asm("prmt.b32 %0, %0, 0, 0xba98;" : "+r"(bytes));
  return bytes;
}

// As __byte_perm, which would spend an instruction on masking a selector that is no constant.
__device__ inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

__device__ inline uint2 load_shared_pair(uint32_t address) {
  uint2 value;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
               : "=r"(value.x), "=r"(value.y)
               : "r"(address)
               : "memory");
  return value;
}

__device__ inline float load_shared_float(uint32_t address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
  return value;
}

__device__ inline void store_shared(uint32_t address, uint32_t value) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

// Four 8 × 8 matrices of 16 bits. Lane l gives the address of row l % 8 of matrix l / 8, and gets
// from each matrix column l / 4 of rows 2 (l % 4) and the next.
__device__ inline uint4 load_transposed(uint32_t address) {
  uint4 value;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(address)
               : "memory");
  return value;
}

// A float, or zero without a read.
__device__ inline void copy_float_async(uint32_t address, const float* source, bool reads) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(source),
               "r"(reads ? 4 : 0)
               : "memory");
}

__device__ inline void store_if(bool condition, void* address, uint2 value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.v2.b32 [%0], {%1, %2}; }" ::"l"(address),
      "r"(value.x), "r"(value.y), "r"(int{condition})
      : "memory");
}

// Starts to write a box by TMA, or to add its values to those in memory.
__device__ inline void write_box(const CUtensorMap& map, int4 at, uint32_t address, bool adds) {
#define EP_WRITE(instruction)                                                                  \
  asm volatile(instruction ".bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(&map), "r"(at.x), \
               "r"(at.y), "r"(at.z), "r"(at.w), "r"(address)                                   \
               : "memory")
  if (adds) {
    EP_WRITE("cp.reduce.async.bulk.tensor.4d.global.shared::cta.add");
  } else {
    EP_WRITE("cp.async.bulk.tensor.4d.global.shared::cta");
  }
#undef EP_WRITE
}

// As bulk_wait_read, for all but the last group.
__device__ inline void wait_until_earlier_writes_have_read() {
  asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
}

// One step's products for half of an Accumulator's columns, in the same layout.
struct Products {
  float values[64];
};

// No access to these registers moves across the call.
__device__ __forceinline__ void pin(Products& products) {
#pragma unroll
  for (float& value : products.values) asm volatile("" : "+f"(value)::"memory");
}

__device__ __forceinline__ void pin(uint4& words) {
  asm volatile("" : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)::"memory");
}

__device__ __forceinline__ void wait_for_all_mmas(Products& products) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(products);
}

// The two words of a descriptor for bundles of 128 columns that follow one another. They hold the
// address and the distance to the next bundle; and the distance to the next eight columns.
__device__ inline uint32_t describe_bundles(uint32_t address) {
  return (address & 0x3ffff) / 16 | 2048 / 16 << 16;
}
constexpr uint32_t kDescribeColumns = 128 / 16;

#define EP_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define EP_16(i) EP_4(i), EP_4(i + 4), EP_4(i + 8), EP_4(i + 12)
#define EP_MMA                                                                            \
  "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {"                               \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
  "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, " \
  "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, " \
  "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "

// Starts one MMA of depth 32, on boxes whose sums run along their rows.
__device__ __forceinline__ void start_mma(Products& products, uint32_t a, uint32_t b, bool adds) {
  float (&d)[64] = products.values;
  asm volatile(
      "{ .reg .pred p; .reg .b64 a, b; setp.ne.u32 p, %66, 0; "
      "mov.b64 a, {%64, %67}; mov.b64 b, {%65, %67}; " EP_MMA "a, b, p, 1, 1; }"
      : EP_16(0), EP_16(16), EP_16(32), EP_16(48)
      : "r"(a), "r"(b), "r"(int{adds}), "n"(kDescribeRows));
}

// The same on registers and two bundles. Lane l has four values from depth 4 (l % 4) on: in a.x
// those of its warp's row l / 4, in a.y those of the row 8 further, and in the others 16 deeper.
__device__ __forceinline__ void start_mma(Products& products, uint4 a, uint32_t b, bool adds) {
  float (&d)[64] = products.values;
  asm volatile("{ .reg .pred p; .reg .b64 b; setp.ne.u32 p, %69, 0; mov.b64 b, {%68, %70}; " EP_MMA
               "{%64, %65, %66, %67}, b, p, 1, 1; }"
               : EP_16(0), EP_16(16), EP_16(32), EP_16(48)
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b), "r"(int{adds}),
                 "n"(kDescribeColumns));
}

#undef EP_MMA
#undef EP_16
#undef EP_4

}  // namespace ep::experts
