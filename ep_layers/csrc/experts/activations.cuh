// The activations and their slopes, on eight values at a time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "gemm.h"

namespace ep::experts {

template <typename T>
__device__ uint32_t pack_pair(float low, float high) {
  uint32_t bits;
  if constexpr (std::is_same_v<T, half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
}

// Eight elements of type T, widened.
template <typename T>
struct Eight {
  float values[8];

  Eight() = default;

  __device__ explicit Eight(uint4 vector) {
    const uint32_t pairs[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::is_same_v<T, half>) {
        values[2 * i] = __half2float(__ushort_as_half(pairs[i]));
        values[2 * i + 1] = __half2float(__ushort_as_half(pairs[i] >> 16));
      } else {
        values[2 * i] = __uint_as_float(pairs[i] << 16);
        values[2 * i + 1] = __uint_as_float(pairs[i] & 0xffff0000);
      }
    }
  }

  __device__ float& operator[](int i) { return values[i]; }

  __device__ uint4 pack() const {
    return {pack_pair<T>(values[0], values[1]), pack_pair<T>(values[2], values[3]),
            pack_pair<T>(values[4], values[5]), pack_pair<T>(values[6], values[7])};
  }
};

// vector + scale · the eight elements at `bias`.
template <typename T>
__device__ uint4 add_bias(uint4 vector, const T* bias, float scale) {
  Eight<T> sums(vector), terms(*reinterpret_cast<const uint4*>(bias));
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] = fmaf(scale, terms[i], sums[i]);
  return sums.pack();
}

__device__ inline float sigmoid(float x) {
  float result = -1.4426950408889634f * x;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(result));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + result));
  return result;
}

struct Activated {
  float value, by_gate, by_up;
};

// Comparisons stand in place of fminf and fmaxf, which would hide a NaN.
template <Activation kActivation>
__device__ Activated activate(float gate, float up) {
  if constexpr (kActivation == kSquaredRelu) {
    const float positive = up < 0 ? 0 : up;
    return {positive * positive, 0, 2 * positive};
  } else {
    // Each of the others is gate · sigmoid(inner) · factor.
    constexpr bool kClamps = kActivation == kClampedSwiglu;
    const bool clamps_gate = kClamps && gate > 7, clamps_up = kClamps && fabsf(up) > 7;
    float inner = gate, inner_slope = 1, factor = up;
    if constexpr (kActivation == kGeglu) {
      inner = gate * (1.5957691216057308f + 0.07135481627260025f * gate * gate);
      inner_slope = 1.5957691216057308f + 0.21406444881780073f * gate * gate;
    } else if constexpr (kClamps) {
      gate = clamps_gate ? 7 : gate;
      factor = (clamps_up ? copysignf(7, up) : up) + 1;
      inner_slope = 1.702f;
      inner = inner_slope * gate;
    }
    const float share = sigmoid(inner), gated = gate * share;
    const float by_gate = (share + gated * (1 - share) * inner_slope) * factor;
    return {gated * factor, clamps_gate ? 0 : by_gate, clamps_up ? 0 : gated};
  }
}

// Calls `body` with the activation as a constant.
template <typename Body>
__device__ __forceinline__ void with_activation(Activation activation, Body body) {
  if (activation == kSwiglu) {
    body(std::integral_constant<Activation, kSwiglu>{});
  } else if (activation == kGeglu) {
    body(std::integral_constant<Activation, kGeglu>{});
  } else if (activation == kClampedSwiglu) {
    body(std::integral_constant<Activation, kClampedSwiglu>{});
  } else {
    body(std::integral_constant<Activation, kSquaredRelu>{});
  }
}

}  // namespace ep::experts
