// A Planner keeps a Group, and its methods take the other fields of planning.h, and then a stream.
#include "../bindings.h"

#include <chrono>
#include <thread>
#include <tuple>

#include "planning.h"

namespace ep::forwarding {
namespace {

using ShapeTuple = std::tuple<int, int, int, int, int, int, bool>;
using CallTuple = std::tuple<ShapeTuple, Address, Address, Address>;

Shape shape_of(const ShapeTuple& shape) {
  return std::apply([](auto... size) { return Shape{size...}; }, shape);
}

class Planner {
 public:
  Planner(Address hops, Address places, Address relays, int num_ranks, int num_nodes, int rank,
          int own_hop, Address is_pending, Address pending_fields, int device)
      : group_{at<int64_t>(hops),
               at<int64_t>(places),
               at<int64_t>(relays),
               num_ranks,
               num_nodes,
               rank,
               own_hop,
               at<bool>(is_pending),
               at<int64_t>(pending_fields)},
        device_(device) {}

  void count(CallTuple call, int64_t max_recv_rows, Address stream) const {
    forwarding::count(call_of(call), max_recv_rows, device_, stream);
  }

  void place(CallTuple call, Address weights, Address reports, int64_t report_stride, int alignment,
             int num_slots, bool keeps_error, Address failed, Address segments, Address counts,
             Address offsets, Address loads, Address summary, uint64_t ticket, Address tokens,
             Address slots, Address terms, Address records, Address stream) const {
    forwarding::place(
        call_of(call),
        {at<float>(weights), at<int64_t>(reports), report_stride, alignment, num_slots, keeps_error,
         at<int>(failed), at<int>(segments), at<int64_t>(counts), at<int>(offsets),
         at<int64_t>(loads), at<int64_t>(summary), ticket, at<int>(tokens), at<int>(slots),
         at<int>(terms), at<int>(records)},
        device_, stream);
  }

 private:
  Call call_of(const CallTuple& call) const {
    const auto& [shape, ids, scratch, message] = call;
    return {group_, shape_of(shape), at<int64_t>(ids), at<char>(scratch), at<int64_t>(message)};
  }

  Group group_;
  int device_;
};

// Whether a summary's ticket has come in time.
bool wait_for_ticket(Address word, uint64_t ticket, double seconds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  while (__atomic_load_n(at<uint64_t>(word), __ATOMIC_ACQUIRE) != ticket) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

}  // namespace

void bind(pybind11::module_& module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  module.def("planning_bytes", [](ShapeTuple shape, int num_nodes) {
    return scratch_bytes(shape_of(shape), num_nodes);
  });
  module.def("wait_for_ticket", wait_for_ticket, without_gil);
  pybind11::class_<Planner>(module, "ForwardingPlanner")
      .def(pybind11::init<Address, Address, Address, int, int, int, int, Address, Address, int>())
      .def("count", &Planner::count, without_gil)
      .def("place", &Planner::place, without_gil);
}

}  // namespace ep::forwarding
