// Forwarding's network hop through NVSHMEM: one message each way between all ranks of a rail.
#pragma once

#include <cstdint>

namespace ep {

constexpr int kNumLanes = 8;
constexpr int kMaxHopParts = 2;
constexpr int64_t kLanePieceBytes = 256 << 10;
constexpr int kHopThreads = 512;

// Sources and targets have `bytes` for each hop, one after the other.
struct HopPart {
  const char* source;
  char* target;
  int64_t bytes;
  bool moves_own;
};

struct HopArgs {
  HopPart parts[kMaxHopParts];
  char* region;    // of the symmetric heap, with its counters zeroed when the ranks connected
  const int* pes;  // [n], each relay's number in NVSHMEM
  int num_nodes, own_hop;
  const uint64_t* aborted;  // pinned
};

// A region starts with each lane's counters: its rounds, and then a signal for each slot and hop.
__host__ __device__ constexpr int64_t counter_bytes(int num_nodes) {
  return (int64_t{kNumLanes} * (1 + 2 * num_nodes) * 8 + 4095) / 4096 * 4096;
}

// Then each lane has a piece for each direction, slot and hop.
constexpr int64_t region_bytes(int num_nodes) {
  return counter_bytes(num_nodes) + kNumLanes * 4 * num_nodes * kLanePieceBytes;
}

const void* hop_kernel();
// For one thread, with no arguments: waits until all of this GPU's puts have landed.
const void* quiet_kernel();

}  // namespace ep
