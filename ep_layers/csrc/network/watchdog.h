// Halts forwarded calls on the GPU, and does so unasked when Python cannot.
//
// forwarding/watch.py ends a call that is held or late, once it has told the other ranks why. But
// its thread needs the GIL, and the GIL's holder may be waiting for that very call: in a CUDA
// graph's destructor, or in a launch that finds the GPU's queue full. So a thread here reads the
// Board too, and halts such a call if it has not been fed for a while.
//
// A halt cannot stop graphs that are queued. Their replays hand NCCL's proxy work that it no longer
// takes, and once its pool is full they block the GPU for good. The thread then ends the process.
#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "../normal/opening.h"
#include "rail.h"

namespace ep::network {

class Watchdog {
 public:
  using Look = std::pair<std::vector<int64_t>, double>;  // the Board, and the seconds stalled

  // The Board and the Mailbox must last until `stop`, and for good where there are graphs.
  explicit Watchdog(Board* board);
  ~Watchdog() { stop(); }
  Watchdog(const Watchdog&) = delete;

  void guard_kernels(Mailbox* mailbox);
  void guard_rail(std::shared_ptr<Rail> rail);
  void set_timeout(double seconds);  // infinite while the host has a deadline of its own
  // After a halt, a call may stall for `grace` seconds. That is infinite where there are no graphs.
  void feed(double grace);

  // Ends our kernels' waits, then NCCL's, and then lets a held kernel go. It makes no CUDA call.
  void halt();
  std::optional<Look> last_look() const;  // only if the thread has halted the calls
  void stop();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace ep::network
