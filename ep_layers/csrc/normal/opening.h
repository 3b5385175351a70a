// How a forwarded call opens and closes. transport/forwarding/opening.py describes the protocol.
#pragma once

#include "../common/layout.cuh"

namespace ep {

// How a rank takes part in an opening.
enum Stance { kQueued, kWaits, kRaises };  // the last also waits, and raises any earlier error

// What a rank's opening message starts with. A report of counts may follow.
struct Opening {
  static constexpr int kFrameWords = 7, kGivenWords = 12;
  Header header;
  int64_t frame[kFrameWords];  // fixes the sizes of all later messages
  int64_t stance, has_unraised;
  int64_t for_hosts[kGivenWords - kFrameWords - 2];
};

// Pinned host memory. Calls are numbered from 1 on the device, so that graphs can replay.
struct Board {
  uint64_t began, opened, ended;  // the last call that has come so far
  uint64_t failed;                // the last whose opening has failed
  uint64_t held;                  // the call that must not go on, if any
  uint64_t released;              // set by the host once NCCL has been aborted
  int64_t operations[2];          // by the call's parity
  // Then every rank's Opening, in a call that is held or whose host waits.
};

// What the three kernels share.
struct Ledger {
  Board* board;
  uint64_t* num_calls;
  Counters* totals;  // the whole call's, where the channel has those of the intranode step
  PlanState* verdict;
};

struct PostArgs {
  Operation op;  // the call's header, and its saved plan if it has one
  Ledger ledger;
  int64_t given[Opening::kGivenWords];  // the words after the header
  const bool* is_pending;
  const int64_t* reports;  // [n, report_words]
  int report_words;
  int64_t* messages;  // [n, words]
  int num_nodes, words;
};

struct GatherArgs {
  Operation op;
  Ledger ledger;           // with no verdict, the messages are not openings
  const int64_t* relayed;  // [n, words]
  const int64_t* relays;   // [n], the ranks that sent them
  int num_nodes, words;
  WindowTable landing;
  int64_t* heard;  // [R, words]
  int rank;        // in the group
  // Where a failure's headers [R] are kept, unless an error is pending. Null if the host waits.
  bool* is_pending;
  Header* pending_headers;
};

struct CloseArgs {
  Operation op;  // with the plan of `output`, if the call has rows for experts
  Ledger ledger;
  int64_t calls, network_bytes;  // for the totals
  Output output;
  char* y;  // or null
  float* route_values;
};

const void* opening_kernel(const PostArgs&);
const void* opening_kernel(const GatherArgs&);
const void* opening_kernel(const CloseArgs&);

}  // namespace ep
