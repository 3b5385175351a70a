// The NCCL communicator among the ranks of one rail.
//
// It is ours and not PyTorch's, so that the Watchdog can abort it without the GIL, and so that
// PyTorch's own watchdog does not end the process when a peer aborts. The library is the very one
// that PyTorch has loaded.
#pragma once

#include <atomic>
#include <cstdint>
#include <future>
#include <mutex>
#include <string>
#include <tuple>
#include <vector>

namespace ep::network {

// The source, the target, a row's bytes and whether the own hop's rows move: see network.py's Part.
using Part = std::tuple<uintptr_t, uintptr_t, int64_t, bool>;

void load_nccl();           // throws if a function is missing
std::string new_rail_id();  // from one rank, for all of the rail's

class Rail {
 public:
  // It returns once all of the rail's ranks have called it.
  Rail(int device, const std::string& id, int own_hop, int num_hops, int max_sms);

  // Queues one kernel, with a message each way on every hop. The sizes are in rows.
  void send(const std::vector<Part>& parts, const std::vector<int64_t>& sends,
            const std::vector<int64_t>& receives, uintptr_t stream);

  // NCCL's kernels stop moments after this returns, and those that are queued do nothing. The
  // result is ready once they have all ended, and their graphs are gone.
  std::shared_future<void> start_abort();
  void shutdown();  // waits for the queued messages

 private:
  int device_, own_hop_, num_hops_;
  std::atomic<void*> communicator_ = nullptr;
  std::timed_mutex sending_;
  std::once_flag has_aborted_;
  std::shared_future<void> aborted_;
};

}  // namespace ep::network
