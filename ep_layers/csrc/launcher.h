// Launches one group's kernels of one mode, and reads what they leave in the mailbox.
#pragma once

#include <cstddef>
#include <cstdint>
#include <future>
#include <optional>
#include <string>
#include <vector>

#include "kernels.cuh"
#include "lending/lending.h"

namespace ep {

// What may differ between the Dispatchers that share a Launcher.
struct Settings {
  int num_sms;
  bool use_tma;
  double timeout;      // seconds
  uintptr_t counters;  // or 0
  bool meets;          // normal/meet.cu goes before an operation's first launch
  bool blocking;       // the caller's stream is to wait for the kernel
  // A GEMM on that stream is to start beside this blocking kernel, or this kernel beside a GEMM.
  bool leads = false, follows = false;
  int num_spare_blocks = 0;
};

// What a rank has left in this rank's control block. Operations are given by sequence number.
struct Trace {
  uint64_t opened;           // its last header
  int64_t opened_operation;  // Header::operation of that one
  uint64_t sent;             // its last rows
  bool has_quit;             // it has set an abort flag that names itself
};

// The operation that this rank gave up on.
struct Absence {
  uint64_t sequence;
  int64_t operation;
  std::vector<Trace> traces;  // by rank; empty if the GPU did not answer in time
};

// A wait that has lasted some milliseconds.
struct Stall {
  uint64_t sequence;
  std::vector<int> missing;
};

// The mailbox is followed by room for the part of a control block that other ranks write.
constexpr size_t kTracesOffset = (sizeof(Mailbox) + 127) / 128 * 128;
constexpr size_t kTracesBytes = offsetof(Control, counts);

// Loads every kernel now: a kernel's first use blocks the host for as long as another one waits.
// Returns the shared memory per warp for bulk copies, or 0 where the code for this GPU has none.
int load_kernels(int device);

uintptr_t create_urgent_stream(int device);
uint64_t launch_count();
void add_clock(int device, uintptr_t stream, uintptr_t total, int sign);

// Becomes ready once all of a device's streams have run dry, or it has failed. Unlike a call to
// cudaDeviceSynchronize, it can be waited for with a deadline.
std::future<void> drain(int device);

class Launcher {
 public:
  // `mailbox` is zeroed pinned memory. `controls` has one block per rank, and this one is zeroed.
  Launcher(bool low_latency, int device, uintptr_t stream, int rank, int num_ranks,
           uintptr_t controls, int64_t control_stride, uintptr_t mailbox);
  ~Launcher();
  Launcher(const Launcher&) = delete;

  void set_window(uintptr_t address, int64_t bytes);

  // These run after the work queued on the `caller` stream: on that stream if they are blocking
  // or in low-latency mode, and otherwise on the group's. They fill in the arguments' channel.
  void dispatch(Settings settings, uintptr_t caller, DispatchArgs args);
  void combine(Settings settings, uintptr_t caller, CombineArgs args);
  void forwarding(Settings settings, uintptr_t caller, ForwardingStep step, ForwardingArgs args);
  template <typename Args>  // of normal/opening.h
  void opening(Settings settings, uintptr_t caller, Args args) {
    settings.use_tma = false;
    launch(opening_kernel(args), settings, caller, args.op, &args);
  }
  void lend(Settings settings, uintptr_t caller, LendingArgs args, int unload_blocks);
  void combine_weight_grad(uintptr_t stream, DType dtype, WeightGradArgs args);
  // After the GEMM that follows a dispatch: records the event that would have stood between them.
  void mark_end();
  void set_probe(uintptr_t timeline, int max_delay_ns);
  void abort();  // ends every wait, now and later. It makes no CUDA call.
  void leave();

  void join();  // puts the group's stream behind every kernel launched so far
  bool was_captured() const { return was_captured_; }  // so the memory must stay mapped
  uint64_t num_launches() const { return num_launches_; }
  bool is_idle() const;
  bool wait_for_report(uint64_t id, double seconds) const;
  const Report& report() const { return channel_.mailbox->report; }
  std::optional<std::string> take_error();  // the headers of the first operation that failed
  std::optional<Stall> take_stall();  // one that has gone on since the last call; no CUDA call
  std::vector<int> missing_ranks() const;
  Absence read_traces(double seconds);  // once ranks are missing. It needs no other rank.

 private:
  void launch(const void* kernel, const Settings& settings, uintptr_t caller, Operation& op,
              void* args);

  int buffer_bytes_for(const Settings& settings, const Header& header) const;
  void move_to(cudaStream_t stream);
  void wait(cudaStream_t stream, cudaStream_t other);

  bool low_latency_, was_captured_ = false, is_end_marked_ = true;
  int device_, buffer_bytes_, priority_;
  uint64_t num_launches_ = 0;
  cudaStream_t stream_, last_stream_, last_captured_stream_ = nullptr;
  cudaEvent_t ready_, last_eager_;
  std::optional<unsigned long long> last_capture_;
  Channel channel_;
};

}  // namespace ep
