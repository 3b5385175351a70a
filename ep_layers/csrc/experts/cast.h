// Casts the experts' matrices from bfloat16 to e4m3, with a scale for each block of 128 × 128.
#pragma once

#include <cstdint>

namespace ep::experts {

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

// For a device of compute capability 9.0.
void launch_cast(const CastArgs& args, int device, uintptr_t stream);
const void* cast_kernel();

}  // namespace ep::experts
