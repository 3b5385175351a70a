// Redundant experts: two normal-mode operations that move only what a table on the device names.
// Both use the borrower's window, whose size then depends on its slots alone.
//
//   lend    the owner pushes each lent expert into the borrower's window
//   unload  follows it, and copies the window to the slots. It waits for nothing, and uses no link,
//           so it may take every SM
//   repay   the borrower stages its slots' gradients. The owner pulls them, and adds them to its
//           own in float32, in the order of the borrowers' ranks
//
// Warp roles. All warps are alike and take pieces of an expert from a work counter. A piece goes to
// or comes from all borrowers in turn, which keeps their links busy together. Warp 0 of a block
// also does the block's waiting, and the first block to arrive opens the operation
// (normal/operation.cuh).
//
// Flags.
//   header_flags[r]  publishes r's header, and that r uses no window: its `unload` has ended too.
//   data_flags[r]    publishes what r has pushed or staged. The warp that ends r's send phase
//                    stores it, after every sending warp has fenced.
#include "../common/rows.cuh"
#include "../normal/operation.cuh"
#include "lending.h"

namespace ep {
namespace {

constexpr int kPieceBytes = 8192;

// A slot that holds one of this rank's experts.
struct Loan {
  uint16_t entry;  // in the table
  uint16_t local;  // the expert
};

struct Loans {
  int count;
  Loan items[kMaxLentSlots];  // in the order of the table
};

// For the whole block.
__device__ void find_loans(const LendingArgs& args, Loans& loans) {
  const Channel& channel = args.op.channel;
  const int num_entries = channel.num_ranks * args.num_slots;
  if (warp_idx() == 0) {
    int count = 0;
    for (int first = 0; first < num_entries; first += 32) {
      const int entry = first + lane_idx();
      const int expert = entry < num_entries ? args.expert_in(entry) : -1;
      const int local = expert - channel.rank * args.num_local_experts;
      const bool is_own = local >= 0 && local < args.num_local_experts;
      const uint32_t lanes = __ballot_sync(kAllLanes, is_own);
      if (is_own) {
        loans.items[count + __popc(lanes & ((1u << lane_idx()) - 1))] = {
            static_cast<uint16_t>(entry), static_cast<uint16_t>(local)};
      }
      count += __popc(lanes);
    }
    if (lane_idx() == 0) loans.count = count;
  }
  __syncthreads();
}

// For the whole grid, once the operation has succeeded.
__device__ void count_loans(const LendingArgs& args, const Loans& loans) {
  if (grid_thread() != 0) return;
  const int num_remote = loans.count - (args.table == nullptr);
  int64_t bytes = 0;
  for (int p = 0; p < args.num_parts; ++p) bytes += args.parts[p].bytes;
  add_to_counter(args.op.channel, &Counters::link_bytes, num_remote * bytes);
}

// The same bytes of every expert.
struct Piece {
  const LentPart& part;
  int64_t start;
  int bytes;

  __device__ char* in_expert(int local) const { return part.expert(local) + start; }
  __device__ char* in_slot(int slot) const { return part.slots + slot * part.bytes + start; }
  __device__ char* in_window(const WindowTable& windows, int rank, int slot) const {
    return windows.base + rank * windows.bytes + part.offset + slot * part.bytes + start;
  }
  __device__ bool is_aligned() const { return part.bytes % 16 == 0; }
};

__device__ int count_pieces(const LendingArgs& args) {
  int count = 0;
  for (int p = 0; p < args.num_parts; ++p) {
    count += ceil_div(args.parts[p].bytes, int64_t{kPieceBytes});
  }
  return count;
}

__device__ Piece piece_at(const LendingArgs& args, int index) {
  int64_t start = int64_t{index} * kPieceBytes;
  int p = 0;
  for (; start >= args.parts[p].bytes; ++p) {
    start -= round_up(args.parts[p].bytes, int64_t{kPieceBytes});
  }
  const int64_t bytes = min(args.parts[p].bytes - start, int64_t{kPieceBytes});
  return {args.parts[p], start, static_cast<int>(bytes)};
}

template <typename Vector>
__device__ void copy_vectors(char* target, const char* source, int bytes) {
  constexpr int kUnroll = 8;
  const int count = bytes / sizeof(Vector);
#pragma unroll 1
  for (int first = lane_idx(); first < count; first += 32 * kUnroll) {
    Vector vectors[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int i = first + 32 * u;
      if (i < count) vectors[u] = __ldcg(reinterpret_cast<const Vector*>(source) + i);
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int i = first + 32 * u;
      if (i < count) reinterpret_cast<Vector*>(target)[i] = vectors[u];
    }
  }
}

// For one warp.
__device__ void copy(const Piece& piece, char* target, const char* source) {
  if (piece.is_aligned()) return copy_vectors<uint4>(target, source, piece.bytes);
  copy_vectors<uint16_t>(target, source, piece.bytes);
}

// For the whole block: `move` gets every piece if this rank `has_any` to send. False unless all
// ranks' pieces have then arrived.
template <typename Move>
__device__ bool send(const LendingArgs& args, uint64_t sequence, bool has_any, Move move) {
  const Channel& channel = args.op.channel;
  const int num_pieces = has_any ? count_pieces(args) : 0;
  WorkCounter work(&channel.own()->progress.send, num_pieces);
  for (int task; work.next(task);) {
    if (task < num_pieces) move(piece_at(args, task));
  }
  if (work.finish(true)) signal_all(channel, &Control::data_flags, sequence);
  return block_wait_for_all(channel, &Control::data_flags, sequence);
}

__global__ __launch_bounds__(kNumThreads, 1) void lend(const __grid_constant__ LendingArgs args) {
  __shared__ Loans loans;
  const Channel& channel = args.op.channel;
  const uint64_t sequence = channel.own()->sequence + 1;
  start_clock(args.op);
  find_loans(args, loans);
  bool ok = open_on_plan(args.op, sequence);
  if (ok) {
    const WindowTable windows = channel.own()->window;
    ok = send(args, sequence, loans.count > 0, [&](const Piece& piece) {
      for (int i = 0; i < loans.count; ++i) {
        const Loan loan = loans.items[i];
        const int borrower = loan.entry / args.num_slots, slot = loan.entry % args.num_slots;
        copy(piece, piece.in_window(windows, borrower, slot), piece.in_expert(loan.local));
      }
    });
  }
  if (ok) count_loans(args, loans);
  if (grid_thread() == 0) *args.failed = !ok;
  close_operation(channel, sequence);
}

__global__ __launch_bounds__(kNumThreads) void unload(const __grid_constant__ LendingArgs args) {
  if (*args.failed) {
    for (int p = 0; p < args.num_parts; ++p) {
      const LentPart& part = args.parts[p];
      fill(part.slots, args.num_slots * part.bytes, kNanByte, grid_thread(), grid_threads());
    }
    return;
  }
  const Channel& channel = args.op.channel;
  const WindowTable windows = channel.own()->window;
  const int num_pieces = count_pieces(args), num_warps = gridDim.x * kNumWarps;
  // Each slot starts at another warp, so that slots of a few pieces are copied side by side.
  for (int slot = 0, first = grid_thread() / 32; slot < args.num_slots; ++slot) {
    if (!args.holds(slot)) continue;
    for (; first < num_pieces; first += num_warps) {
      const Piece piece = piece_at(args, first);
      copy(piece, piece.in_slot(slot), piece.in_window(windows, channel.rank, slot));
    }
    first -= num_pieces;
  }
}

// For one warp: adds to a piece of one expert's gradient those of its loans, the first of which is
// loans.items[first_loan].
template <typename T, typename Vector>
__device__ void add_vectors(const LendingArgs& args, const WindowTable& windows, const Loans& loans,
                            int first_loan, const Piece& piece) {
  constexpr int kUnroll = 4;
  const int count = piece.bytes / sizeof(Vector), local = loans.items[first_loan].local;
  Vector* own = reinterpret_cast<Vector*>(piece.in_expert(local));
#pragma unroll 1
  for (int first = lane_idx(); first < count; first += 32 * kUnroll) {
    const auto load = [&](Vector(&vectors)[kUnroll], const Vector* source) {
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        vectors[u] = first + 32 * u < count ? __ldcg(source + first + 32 * u) : Vector{};
      }
    };
    Floats<T, Vector> sums[kUnroll];
    Vector own_terms[kUnroll], terms[kUnroll];
    load(own_terms, own);  // added last, so that it is in flight beside the others
#pragma unroll 1
    for (int i = first_loan; i < loans.count; ++i) {
      const Loan loan = loans.items[i];
      if (loan.local != local) continue;
      const int borrower = loan.entry / args.num_slots, slot = loan.entry % args.num_slots;
      load(terms, reinterpret_cast<const Vector*>(piece.in_window(windows, borrower, slot)));
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) sums[u].add(terms[u], 1.0f);
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      sums[u].add(own_terms[u], 1.0f);
      if (first + 32 * u < count) own[first + 32 * u] = sums[u].round();
    }
  }
}

// For the whole block, once every rank has staged its gradients.
__device__ void collect(const LendingArgs& args, const WindowTable& windows, const Loans& loans) {
  const int num_pieces = loans.count > 0 ? count_pieces(args) : 0;
  WorkCounter work(&args.op.channel.own()->progress.receive, num_pieces);
  for (int task; work.next(task) && task < num_pieces;) {
    const Piece piece = piece_at(args, task);
    for (int i = 0; i < loans.count; ++i) {
      bool is_repeat = false;
      for (int j = lane_idx(); j < i; j += 32) {
        is_repeat |= loans.items[j].local == loans.items[i].local;
      }
      if (__any_sync(kAllLanes, is_repeat)) continue;
      const auto add = [&](auto element, auto word) {
        using T = decltype(element);
        if (piece.is_aligned()) return add_vectors<T, uint4>(args, windows, loans, i, piece);
        add_vectors<T, decltype(word)>(args, windows, loans, i, piece);
      };
      if (piece.part.dtype == kBFloat16) {
        add(__nv_bfloat16{}, uint16_t{});
      } else if (piece.part.dtype == kFloat16) {
        add(__half{}, uint16_t{});
      } else {
        add(float{}, uint32_t{});
      }
    }
  }
}

// For the whole block. It fills all by itself, since other blocks may not have failed.
__device__ void spoil_gradients(const LendingArgs& args) {
  for (int p = 0; p < args.num_parts; ++p) {
    for (int local = 0; local < args.num_local_experts; ++local) {
      fill(args.parts[p].expert(local), args.parts[p].bytes, kNanByte, threadIdx.x, kNumThreads);
    }
  }
}

__global__ __launch_bounds__(kNumThreads, 1) void repay(const __grid_constant__ LendingArgs args) {
  __shared__ Loans loans;
  const Channel& channel = args.op.channel;
  const uint64_t sequence = channel.own()->sequence + 1;
  start_clock(args.op);
  find_loans(args, loans);
  bool ok = open_on_plan(args.op, sequence);
  const WindowTable windows = channel.own()->window;
  // A rank's slots are filled in order.
  ok = ok && send(args, sequence, args.holds(0), [&](const Piece& piece) {
         for (int slot = 0; slot < args.num_slots && args.holds(slot); ++slot) {
           copy(piece, piece.in_window(windows, channel.rank, slot), piece.in_slot(slot));
         }
       });
  if (ok) {
    count_loans(args, loans);
    collect(args, windows, loans);
  } else if (load_acquire_gpu(&channel.own()->progress.verdict) != kGrowWindow) {
    spoil_gradients(args);  // but not if the host will try again
  }
  close_operation(channel, sequence);
}

}  // namespace

const void* lend_kernel() { return reinterpret_cast<const void*>(lend); }
const void* unload_kernel() { return reinterpret_cast<const void*>(unload); }
const void* repay_kernel() { return reinterpret_cast<const void*>(repay); }

}  // namespace ep
