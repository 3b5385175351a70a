// What lies where: in the control block, in the window, in a plan and in pinned host memory.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "groups.h"
#include "probe.h"

namespace ep {

constexpr int kMaxRanks = 128;
constexpr int kMaxExperts = 16384;
constexpr int kMaxPushedExperts = 4096;  // in low-latency mode
constexpr int kNumSlots = 4;
constexpr int kMaxRows = 0x7fff0000;
constexpr int kNumWarps = 16;
constexpr int kNumThreads = 32 * kNumWarps;

enum DType { kBFloat16, kFloat16, kFloat32, kFloat64 };  // float64 is only ever refused

// Bits of Header::encoding.
enum Encoding { kFp8 = 1, kPowerOfTwo = 2, kStaysFp8 = 4 };

// An FP8 row on the link: its values, then its scales here, then padding.
__host__ __device__ constexpr int64_t fp8_scales_offset(int64_t hidden) {
  return (hidden + 15) / 16 * 16;
}

// transport/header.py has the same fields in the same order.
struct alignas(16) Header {
  static constexpr int kNumAgreed = 8;  // the leading fields, which must be equal on all ranks
  int64_t operation, dispatcher, plan, hidden, dtype, flags, static_top_k, encoding;
  int64_t refusal, failed_plan, bad_token, bad_id, num_experts, num_rows, max_recv_rows;
  int64_t num_tokens, top_k, window_bytes, lists_offset;
  union {
    int64_t slot_tokens;   // low-latency mode
    int64_t has_unraised;  // normal mode, where the host waits: an earlier error is in the mailbox
  };
  int64_t num_slots;
  char message[344];

  __host__ __device__ int64_t row_bytes() const {
    return hidden * (dtype == kFloat64 ? 8 : dtype == kFloat32 ? 4 : 2);
  }
  __host__ __device__ int64_t wire_bytes() const {
    if (!(encoding & kFp8)) return row_bytes();
    return (fp8_scales_offset(hidden) + (hidden + 127) / 128 * 4 + 127) / 128 * 128;
  }
};
static_assert(sizeof(Header) == 32 * sizeof(uint4), "one warp stores a header at once");

// What all ranks conclude from one set of headers.
enum Verdict : uint32_t { kUndecided, kProceed, kGrowWindow, kFailed, kUnraised, kPeerMissing };

struct RankSet {
  uint32_t words[kMaxRanks / 32];
};

// An abort flag: "Operations from this one on cannot finish, for want of these ranks."
struct MissingRanks {
  uint64_t from_sequence;  // 0: not set. Stored last, with release.
  RankSet missing;
};

// A rank orders its peers rank+1, rank+2, ... and itself last.
__device__ inline int turn_of(int peer, int rank, int num_ranks) {
  return (peer - rank - 1 + num_ranks) % num_ranks;
}

// A rank's tokens are cut into at most kNumGroups slices, of this many tokens each.
__device__ inline int tokens_per_slice(int num_tokens) {
  return num_tokens > 128 * kNumGroups ? (num_tokens - 1) / kNumGroups + 1 : 128;
}

// A "visit" is a token on one rank that it is routed to: what crosses a link once.
struct Counts {
  // Routes per expert [E], then routes and visits per destination's turn [R] each.
  int totals[kMaxExperts + 2 * kMaxRanks];
  int route_start[kMaxRanks + 1];
  int visit_start[kMaxRanks + 1];
};

// Normal mode's window. Rows come first: staged tokens in dispatch, one slot per remote visit in
// combine. At Header::lists_offset, dispatch has SentRoute[T·K] and then each visit's first route,
// int[T·K], both grouped by destination. Combine has float[T·K] there, for the routes' values.
struct alignas(16) SentRoute {
  int row;  // on the destination
  int id;   // token · K + k
  float weight;
  int token;
};

// Low-latency mode's counterpart. low_latency/exchange.cuh describes that window.
struct alignas(16) PushedRoute {
  int expert;  // or kNoRoute
  int place;   // among the sender's routes to that expert
  float weight;
};

// The part of one source's lists that is meant for this rank.
struct Source {
  const SentRoute* routes;
  const int* first_routes;
  int visit_start, num_visits;
  int route_start, num_routes;
  int visits_before, routes_before;  // summed over the sources of earlier turns
  int tokens_per_slice;
};

// Work that warps take from a work counter, so that nothing relies on the whole grid being
// resident.
struct alignas(128) Phase {
  uint32_t next, done;
};

// Zero between kernels: the last block to leave clears it.
struct Progress {
  Phase count, scan, open, send, lists, receive;
  uint32_t sent[kNumGroups], received[kNumGroups];  // tasks done, by group
  uint32_t verdict;
  uint32_t first_bad_route;  // complemented, so that 0 is none and the maximum is the first
  uint32_t num_exited;
};

struct WindowTable {
  char* base;     // rank r's window is at base + r · bytes
  int64_t bytes;  // kernels read both from here, so that captured graphs survive growth
};

// One per rank, mapped by every rank. It never moves.
struct Control {
  static constexpr int kHistogramSize = 1 << 18;

  // Element r is written by rank r alone. Flags hold a sequence number and only grow.
  uint64_t header_flags[kMaxRanks];
  uint64_t data_flags[kMaxRanks];
  uint64_t second_flags[kMaxRanks];             // of a dispatch's second launch
  uint64_t meeting_flags[kMaxRanks];            // see normal/meet.cu
  uint64_t group_flags[kNumGroups][kMaxRanks];  // parts of what data_flags publishes
  MissingRanks abort_flags[kMaxRanks];
  Header headers[kNumSlots][kMaxRanks];  // by sequence number

  // Written by the owner, read by all, and indexed by the sequence number's parity. A rank reaches
  // operation s+2 only after it has seen every header of s+1, which a peer publishes after
  // finishing s: so two are enough.
  Counts counts[2];

  // The owner's alone.
  uint64_t sequence;  // of the last operation opened; 64 bits never wrap
  uint32_t gave_up;
  uint32_t is_half_done;  // the last operation's second launch is still to come
  WindowTable window;
  Progress progress;
  Source sources[kMaxRanks];      // by turn
  int first_row[kMaxExperts];     // where this rank's routes to each expert start on its rank
  int histogram[kHistogramSize];  // the counting sort's [bin][chunk]
};

// For a host that waits for an operation's verdict.
struct Report {
  uint64_t id;  // stored last, with release
  int64_t verdict, num_rows, num_visits, num_routes;
  int64_t max_window_bytes, max_tokens, max_slots, max_routes;  // over all ranks
  int64_t tokens_per_expert[kMaxExperts];
};

// Pinned host memory.
struct Mailbox {
  uint64_t host_abort;  // set by the host: stop waiting
  MissingRanks abort_flag;
  // Renewed by a long wait, with whom it lacks, and cleared by the host that reads it.
  MissingRanks stall;
  uint64_t has_error;  // set by the device, cleared by the host once it has raised the error
  Header error_headers[kMaxRanks];
  Report report;
};

// Running totals over a Dispatcher's dispatches, or over its combines.
struct Counters {
  int64_t calls;
  int64_t busy_ns;        // kernels ran
  int64_t wait_ns;        // of that, other ranks' flags were awaited with this rank's part sent
  int64_t link_bytes;     // rows of this rank's tokens, to or from other ranks
  int64_t network_bytes;  // all that was sent to other nodes
};

struct Channel {
  char* controls;
  int64_t control_stride;
  Mailbox* mailbox;
  uint64_t timeout_ns;
  int rank, num_ranks;
  int buffer_bytes;    // shared memory per warp; 0 where rows move by vector loads
  Counters* counters;  // or null
  Probe probe;
  int num_spare_blocks;  // the grid's last, which leave early: see normal/dispatch.cu

  __host__ __device__ Control* control(int r) const {
    return reinterpret_cast<Control*>(controls + r * control_stride);
  }
  __host__ __device__ Control* own() const { return control(rank); }
  __device__ Header* headers(uint64_t sequence) const {
    return own()->headers[sequence % kNumSlots];
  }
  __device__ char* window(int r) const { return own()->window.base + r * own()->window.bytes; }
};

// A token that came to this rank. Its rows are route_rows[first_route, first_route + num_routes).
struct alignas(16) Visit {
  int token;
  int slot;  // in its source rank's window, for combine
  int first_route;
  uint32_t source : 7, slice : 4, num_routes : 21;
};
static_assert(kMaxRanks <= 1 << 7 && kNumGroups <= 1 << 4);

// A term of a sum: a row of this rank if it is 0 or more, and otherwise one of these.
constexpr int kNoRoute = -1;
constexpr int kInEarlierSlot = -2;  // an earlier route of the token went to the same rank
constexpr int kFirstSlot = -3;      // slot s of this rank's window is kFirstSlot - s

struct PlanState {
  int64_t number;  // the sequence number of its dispatch
  int failed, num_visits;
  int num_sent;  // normal mode: visits of this rank's tokens to other ranks
};

// Normal mode: how a plan's visits fall into groups.
struct VisitGroups {
  int slice_ends[kNumGroups];  // one past the last place in Plan::visits of each slice, or 0
  int num_by_first[kNumGroups], num_by_last[kNumGroups];
};

struct Segment {
  int end, padded_end;
};

struct Plan {
  PlanState* state;
  VisitGroups* groups;
  Segment* segments;  // [E/R]
  int* terms;         // [T·K], for this rank's own tokens
  Visit* visits;      // sources interleaved by turn, so that movers use all links at once
  int* route_rows;    // low-latency mode has this list alone: see VisitIndex
  int* route_ids;
  // [N] each, or null. The visits again, by the group of their first expert here, and the remote
  // ones by that of their last. A group's list begins at its first row, in no fixed order.
  Visit *visits_by_first, *visits_by_last;
  int num_tokens, top_k, num_local_experts, num_rows;
  int alignment;
};

// An operation may be two launches. In normal mode that is a dispatch whose host has to learn N
// before it can allocate the rows, or a combine that sums on more SMs than it sends on. In
// low-latency mode it is any start and its hook.
enum Steps { kSend = 1, kReceive = 2 };

// What every kernel that takes part in an operation is told.
struct Operation {
  Header header;
  Channel channel;
  Plan plan;
  uint64_t report_id;  // 0: the host does not wait for the verdict
  int steps;
  uint64_t* saved_sequence;  // low-latency mode: carries the sequence number between two launches
};

// A new low-latency plan may give every expert the same room, C rows, and leave the spare ones
// unwritten. Scales then lie as [E/R][ceil(H/128)][C], and Routing::offsets receives the counts.
// H is a multiple of 16.
struct Packing {
  int room;         // C; 0: not packed
  bool exponents;   // a scale is its exponent byte alone, and four in a row make a word
  int64_t* ranges;  // [E/R][R]: a sender's first row in the segment << 32 | its number of rows
  int* totals;      // [E/R], to which the counts are added; or null
};

// What a dispatch gives back.
struct Output {
  char* rows;        // [N, H]
  float* weights;    // [N], for a new plan
  float* scales;     // [N, ceil(H/128)], where rows stay FP8
  bool zeroes_tail;  // also the rows after the last segment
  Packing packing;
};

}  // namespace ep
