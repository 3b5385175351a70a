// Casts a row's blocks of 128 values, each of which half a warp holds, to e4m3.
#pragma once

#include "activations.cuh"
#include "fp8_instructions.cuh"

namespace ep::experts {

using Values = Eight<nv_bfloat16>;

// The smallest power of two, if any, that brings values up to a magnitude within e4m3's 448.
// transport/fp8.py chooses the same.
class Scale {
 public:
  // `largest` is that magnitude's bits.
  __device__ explicit Scale(uint32_t largest) {
    constexpr int kInfinity = 0x7f800000, kNan = 0x7fc00000, kUnit = 1 << 23;
    const int rounded = (largest + (kUnit / 4 - 1)) & kInfinity;  // up from above 1.75
    bits_ = largest < kInfinity ? max(rounded - 8 * kUnit, kUnit) : kNan;
  }

  __device__ float value() const { return __int_as_float(bits_); }
  __device__ float inverse() const { return __int_as_float((254 << 23) - bits_); }

  __device__ uint2 cast(Values& x) const {
    const float by = inverse();
    return {cast_four(x[0] * by, x[1] * by, x[2] * by, x[3] * by),
            cast_four(x[4] * by, x[5] * by, x[6] * by, x[7] * by)};
  }

 private:
  int bits_;
};

// As bits, which order a NaN last.
__device__ inline uint32_t largest_in_lane(Values& values) {
  float largest = larger(fabsf(values[0]), fabsf(values[1]));
#pragma unroll
  for (int i = 2; i < 8; ++i) largest = larger(largest, fabsf(values[i]));
  return __float_as_uint(largest);
}

struct Largest {
  uint32_t in_half, in_warp;
};

__device__ inline Largest find_largest(Values& values) {
  const uint32_t own = largest_in_lane(values);
  const bool is_low = lane_idx() < 16;
  const uint32_t low = __reduce_max_sync(kAllLanes, is_low ? own : 0);
  const uint32_t high = __reduce_max_sync(kAllLanes, is_low ? 0 : own);
  return {is_low ? low : high, max(low, high)};
}

// Casts and stores this lane's part of a block, which starts `place` values into `rows`.
__device__ inline void store_cast(bool condition, Values& values, Scale scale, void* rows,
                                  float* scales, uint64_t place) {
  store_if(condition, static_cast<char*>(rows) + place, scale.cast(values));
  write_if<false>(condition && lane_idx() % 16 == 0, scales + place / kScaleBlock, scale.value());
}

}  // namespace ep::experts
