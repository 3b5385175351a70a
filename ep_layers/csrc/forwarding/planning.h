// Plans a forwarded dispatch. transport/forwarding/planning.py has the letters, and defines every
// result.
#pragma once

#include <array>
#include <cstdint>

namespace ep::forwarding {

// A RailMap, and the tensors of a Pending.
struct Group {
  const int64_t *hops, *places;  // [R]
  const int64_t* relays;         // [n]
  int num_ranks, num_nodes, rank, own_hop;
  bool* is_pending;
  int64_t* pending_fields;  // [R, 7]
};

struct Shape {
  int num_tokens, top_k, num_experts, num_chunks, chunk_tokens, num_sizes;
  bool is_static;
};

// What both halves of the planning are given.
struct Call {
  Group group;
  Shape shape;
  const int64_t* ids;  // [T, K]
  char* scratch;       // of scratch_bytes, 8-byte aligned. The first half fills it for the second.
  // [n, E + 3 + W + 1]. The last word is the share of record.cuh's pool that this rank needs.
  int64_t* message;
};

struct PlaceArgs {
  const float* weights;    // [T, K]
  const int64_t* reports;  // every rank's message to this node
  int64_t report_stride;
  int alignment, num_slots;
  bool keeps_error;  // Pending.begin_record
  // Set beforehand if the opening has failed. `reports` may then hold anything, and no error is
  // kept.
  int* failed;
  int* segments;  // [E/R, 2]
  int64_t* counts;
  int* offsets;
  int64_t* loads;
  // Pinned; null with static shapes. After Placed.summary come the records' width, and `ticket`,
  // which publishes the rest.
  int64_t* summary;
  uint64_t ticket;
  int *tokens, *slots, *terms;
  int* records;  // with room for the widest
};

int64_t scratch_bytes(const Shape& shape, int num_nodes);
void count(const Call& call, int64_t max_recv_rows, int device, uintptr_t stream);
void place(const Call& call, const PlaceArgs& args, int device, uintptr_t stream);
std::array<const void*, 2> counting_kernels();
std::array<const void*, 2> placing_kernels();

}  // namespace ep::forwarding
