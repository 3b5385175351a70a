#include "../bindings.h"

#include "watchdog.h"

namespace py = pybind11;

namespace ep::network {

void bind(py::module_& module) {
  const WithoutGil without_gil;
  module.def("load_nccl", load_nccl);
  module.def("new_rail_id", [] { return py::bytes(new_rail_id()); });
  py::class_<Rail, std::shared_ptr<Rail>>(module, "Rail")
      .def(py::init([](int device, const std::string& id, int own_hop, int num_hops, int max_sms) {
        const py::gil_scoped_release released;
        return std::make_shared<Rail>(device, id, own_hop, num_hops, max_sms);
      }))
      .def(
          "confirm_messages",
          [](Rail& self, uintptr_t mailbox, uintptr_t words) {
            self.confirm_messages(&reinterpret_cast<Mailbox*>(mailbox)->host_abort,
                                  reinterpret_cast<uint64_t*>(words));
          },
          without_gil)
      .def("send", &Rail::send, without_gil)
      .def(
          "abort", [](Rail& self) { self.start_abort().wait(); }, without_gil)
      .def("shutdown", &Rail::shutdown, without_gil);
  py::class_<Watchdog>(module, "Watchdog")
      .def(py::init([](uintptr_t board) { return new Watchdog(reinterpret_cast<Board*>(board)); }))
      .def("guard_kernels",
           [](Watchdog& self, uintptr_t mailbox) {
             self.guard_kernels(reinterpret_cast<Mailbox*>(mailbox));
           })
      .def("guard_rail", &Watchdog::guard_rail)
      .def("set_timeout", &Watchdog::set_timeout)
      .def("feed", &Watchdog::feed)
      .def("halt", &Watchdog::halt, without_gil)
      .def("last_look", &Watchdog::last_look)
      .def("stop", &Watchdog::stop);
}

}  // namespace ep::network
