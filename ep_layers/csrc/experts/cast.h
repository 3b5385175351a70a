// Casts from bfloat16 to e4m3, and the check that a cast of the weights is still theirs.
#pragma once

#include <array>
#include <cstdint>

namespace ep::experts {

// The experts' matrices, with a scale for each block of 128 × 128.
struct CastArgs {
  const void* source;       // [E, rows, columns], both multiples of 128
  const int64_t* table;     // [E] or null, as in gemm.h
  void* values;             // [E, rows, columns], or null
  float* scales;            // [E, rows / 128, columns / 128]
  void* transposed_values;  // [E, columns, rows], or null
  float* transposed_scales;
  int num_experts;
  int rows;
  int columns;
};

// Tokens, to the bits that a dispatch gives them with powers of two as scales.
struct TokenCastArgs {
  const void* source;  // [num_blocks, 128]
  void* values;        // [num_blocks, 128]
  float* scales;       // [num_blocks]
  int64_t num_blocks;
};

constexpr int kSampleWords = 1024;

// Evenly spaced words of each projection's weights.
struct SampleArgs {
  const uint32_t* up;
  int64_t up_words;  // at least kSampleWords
  const uint32_t* down;
  int64_t down_words;
  uint32_t* sample;  // [2, kSampleWords]
  int* has_changed;  // null: the sample is written. Otherwise it is set if the sample differs.
};

// For a device of compute capability 9.0.
void launch_cast(const CastArgs& args, int device, uintptr_t stream);
void launch_token_cast(const TokenCastArgs& args, int device, uintptr_t stream);
void launch_sample(const SampleArgs& args, int device, uintptr_t stream);
std::array<const void*, 3> cast_kernels();

}  // namespace ep::experts
