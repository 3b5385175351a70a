// The arguments of the kernels that move lent experts' weights, and their gradients back.
#pragma once

#include "../common/layout.cuh"

namespace ep {

constexpr int kMaxLentSlots = 4096;  // of all ranks together
constexpr int kMaxLentParts = 8;

// One parameter of the experts, or its gradient. Every address is a multiple of 16, except those
// of stacked experts whose size is none.
struct LentPart {
  char* own;                 // this rank's experts
  const int64_t* distances;  // [E/R]: of each from `own`, in units of 16 bytes. Null: stacked
  char* slots;               // [n] of them
  int64_t bytes;             // of one
  int64_t offset;            // of its n slots in a window
  DType dtype;               // gradients are summed in it

  __device__ char* expert(int local) const {
    return own + (distances ? 16 * distances[local] : local * bytes);
  }
};

struct LendingArgs {
  Operation op;
  bool repays;  // gradients go to the owners; otherwise weights go to the borrowers
  // [R][n]: the expert in each slot, or -1. Null: slot s of every rank holds expert s.
  const int* table;
  int num_slots, num_local_experts;
  int* failed;  // from `lend` to `unload`
  int num_parts;
  LentPart parts[kMaxLentParts];

  __device__ int expert_in(int entry) const { return table ? table[entry] : entry % num_slots; }
  __device__ bool holds(int slot) const {
    return expert_in(op.channel.rank * num_slots + slot) >= 0;
  }
};

const void* lend_kernel();
const void* unload_kernel();
const void* repay_kernel();

}  // namespace ep
