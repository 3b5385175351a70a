// The NCCL communicator among the ranks of one rail.
//
// It is ours and not PyTorch's, so that the Watchdog can abort it without the GIL, and so that
// PyTorch's own watchdog does not end the process when a peer aborts. The library is the very one
// that PyTorch has loaded.
//
// An aborted NCCL kernel stops waiting and copying, but still counts its data as sent. On a network
// nothing leaves, since the proxy has ended. But a receiver that shares memory with the sender
// takes whatever lies there. So on such a rail each message is followed by its sender's abort word.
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

struct RelayArgs {
  uint64_t* host_abort;  // this rank's
  uint64_t* words;       // [n + 1], pinned: each relay's abort word, and whether any was set
  int num_hops;
};
const void* relay_kernel();

void load_nccl();           // throws if a function is missing
std::string new_rail_id();  // from one rank, for all of the rail's

class Rail {
 public:
  // It returns once all of the rail's ranks have called it.
  Rail(int device, const std::string& id, int own_hop, int num_hops, int max_sms);

  // From now on abort words follow every message. All of the rail's ranks call this, or none.
  void confirm_messages(uint64_t* host_abort, uint64_t* words);

  // Queues one kernel, with a message each way on every hop. The sizes are in rows.
  void send(const std::vector<Part>& parts, const std::vector<int64_t>& sends,
            const std::vector<int64_t>& receives, uintptr_t stream);

  // Moments after this returns, NCCL's kernels no longer wait, and no data crosses a network. The
  // result is ready once they have all ended, and their graphs are gone.
  std::shared_future<void> start_abort();
  void shutdown();  // waits for the queued messages

 private:
  void exchange_abort_words(void* communicator, uintptr_t stream);

  int device_, own_hop_, num_hops_;
  RelayArgs relays_ = {};
  std::atomic<void*> communicator_ = nullptr;
  std::timed_mutex sending_;
  std::once_flag has_aborted_;
  std::shared_future<void> aborted_;
};

}  // namespace ep::network
