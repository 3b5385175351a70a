// What the planning's two halves share. Each chunk's U slots are cut into pieces of 32, so that one
// word says which of a piece's tokens take a hop.
#pragma once

#include "../common/layout.cuh"
#include "../common/ptx.cuh"
#include "../host.h"
#include "planning.h"

namespace ep::forwarding {

constexpr int kPieceThreads = 256;
constexpr int kNone = -1;

struct alignas(8) Found {
  int hop;      // kNone where there is no good route
  int earlier;  // routes to the same expert, before this one in its piece
};

// Call::scratch. P counts the pieces of all chunks.
struct Scratch {
  int pieces_per_chunk, num_pieces;
  int64_t num_bytes = 0;
  Found* found;          // [T, K]
  int* counts;           // [P, E]
  uint32_t* visits;      // [P, n]: a bit for each token that takes the hop
  int* pairs;            // [P, n]: the routes that take the hop
  uint32_t* bad_routes;  // [P]: the first
  int* routes_before;    // [P, E]: `counts`, summed over the earlier pieces
  int* rows_before;      // [P + 1, n]: the rows sent by the earlier pieces
  int* pairs_before;     // [P + 1, n]
  int* record_width;
  int64_t* totals;        // [E]: all ranks' routes
  int64_t* first_rows;    // [E]: of this rank's routes, on the expert's rank
  int64_t* ends;          // [E]: of the expert's padding there
  int* first_slots;       // [C, n]: each hop's first row in a chunk
  int64_t* chunk_starts;  // [C]

  Scratch(const Shape& shape, int64_t num_nodes, char* memory)
      : pieces_per_chunk((shape.chunk_tokens + 31) / 32),
        num_pieces(shape.num_chunks * pieces_per_chunk) {
    const auto take = [&](auto*& array, int64_t length) {
      const uintptr_t address = reinterpret_cast<uintptr_t>(memory) + num_bytes;
      array = reinterpret_cast<std::remove_reference_t<decltype(array)>>(address);
      num_bytes += (length * sizeof(*array) + 7) / 8 * 8;
    };
    const int64_t num_experts = shape.num_experts;
    take(found, int64_t{shape.num_tokens} * shape.top_k);
    take(counts, num_pieces * num_experts);
    take(visits, num_pieces * num_nodes);
    take(pairs, num_pieces * num_nodes);
    take(bad_routes, num_pieces);
    take(routes_before, num_pieces * num_experts);
    take(rows_before, (num_pieces + 1) * num_nodes);
    take(pairs_before, (num_pieces + 1) * num_nodes);
    take(record_width, 1);
    take(totals, num_experts);
    take(first_rows, num_experts);
    take(ends, num_experts);
    take(first_slots, shape.num_chunks * num_nodes);
    take(chunk_starts, shape.num_chunks);
  }
};

struct Piece {
  int64_t first_token;
  int num_slots, num_tokens;
};

struct Planning : Call {
  Scratch work;

  explicit Planning(const Call& call) : Call(call), work(shape, group.num_nodes, scratch) {}

  __device__ int num_local() const { return shape.num_experts / group.num_ranks; }

  __device__ int share_column() const { return shape.num_experts + 3 + shape.num_sizes; }
  __device__ int64_t* message_to(int64_t hop) const { return message + hop * (share_column() + 1); }

  __device__ int64_t* end_of_sizes(int64_t* summary) const {
    return summary + 2 + num_local() + 2 * group.num_nodes * shape.num_sizes;
  }

  __device__ Piece piece(int number) const {
    const int offset = number % work.pieces_per_chunk * 32;
    const int64_t first = int64_t{number / work.pieces_per_chunk} * shape.chunk_tokens + offset;
    const int num_slots = min(shape.chunk_tokens - offset, 32);
    const int64_t left = max(shape.num_tokens - first, int64_t{0});
    return {first, num_slots, static_cast<int>(min(left, int64_t{num_slots}))};
  }

  // A bit for each of a piece's slots that is sent on a hop.
  __device__ uint32_t sent(int number, int hop) const {
    if (shape.is_static) return kAllLanes >> (32 - piece(number).num_slots);
    return work.visits[int64_t{number} * group.num_nodes + hop];
  }

  // These two read `rows_before` or `pairs_before`.
  __device__ int before_chunk(const int* before, int64_t chunk, int hop) const {
    return before[chunk * work.pieces_per_chunk * group.num_nodes + hop];
  }
  __device__ int in_chunk(const int* before, int chunk, int hop) const {
    return before_chunk(before, chunk + 1, hop) - before_chunk(before, chunk, hop);
  }
};

template <typename... Args>
void run(void (*kernel)(Args...), int64_t blocks, int threads, uintptr_t stream, Args... args) {
  void* pointers[] = {&args...};
  check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), blocks, threads, pointers, 0,
                         reinterpret_cast<cudaStream_t>(stream)),
        "kernel launch");
}

inline int blocks_for(int count, int per_block) { return (count + per_block - 1) / per_block; }

}  // namespace ep::forwarding
