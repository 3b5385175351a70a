// The module itself, and the bindings of the transfers.
#include "bindings.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <string>
#include <tuple>

#include "deep_ep/routes.h"
#include "launcher.h"
#include "mapping.h"

namespace py = pybind11;

namespace ep {
namespace {

static_assert(sizeof(Board) == 8 * 8 && sizeof(Opening) == 76 * 8,
              "forwarding/watch.py reads them");
static_assert(sizeof(Counters) == 5 * sizeof(int64_t), "transport/stats.py names its words");

// A plan is two int32 tensors: `state`, sized by this rank's tokens, and `lists`, by its rows.
int64_t state_words(int64_t num_routes, int num_local_experts) {
  return (sizeof(PlanState) + sizeof(VisitGroups) + num_local_experts * sizeof(Segment)) / 4 +
         num_routes;
}

int64_t list_words(int64_t num_visits, int64_t num_routes) {
  return num_visits * sizeof(Visit) / 4 + 2 * num_routes;
}

using PlanFields = std::tuple<Address, int, int, int, int, Address, int, int, int, bool>;
using RoutingFields = std::tuple<Address, bool, Address, Address, Address, Address, Address, int>;
using PackingFields = std::tuple<int, bool, Address, Address>;
using OutputFields = std::tuple<Address, Address, Address, bool, std::optional<PackingFields>>;
using AreaFields = std::tuple<Address, int64_t>;
using DispatchFields = std::tuple<PlanFields, std::optional<RoutingFields>, Address, OutputFields,
                                  bool, Address, int, std::optional<AreaFields>>;
using CombineFields = std::tuple<PlanFields, Address, Address, Address, bool, Address, Address,
                                 bool, Address, Address, int>;
using ForwardingFields = std::tuple<PlanFields, ForwardingStep, Address, Address, Address, Address,
                                    int, int, Address, Address, Address, int>;
using LedgerFields = std::tuple<Address, Address, Address, Address>;
using PostFields = std::tuple<PlanFields, LedgerFields, std::vector<int64_t>, Address, Address, int,
                              Address, int, int>;
using GatherFields = std::tuple<LedgerFields, Address, Address, int, int, AreaFields, Address, int,
                                Address, Address>;
using CloseFields =
    std::tuple<PlanFields, LedgerFields, int64_t, int64_t, OutputFields, Address, Address>;
using WeightGradFields = std::tuple<PlanFields, int, int, Address, Address, Address, Address>;
using LentPartFields = std::tuple<Address, Address, Address, int64_t, int64_t, int>;
using LendingFields =
    std::tuple<bool, Address, int, int, Address, std::vector<LentPartFields>, int>;
using SettingsFields = std::tuple<std::string, int, bool, double, Address, bool>;

Plan plan_of(const PlanFields& fields) {
  const auto [state, num_tokens, top_k, num_local_experts, alignment, lists, num_visits, num_routes,
              num_rows, by_expert] = fields;
  Plan plan = {};
  if (state) {
    plan.state = at<PlanState>(state);
    plan.groups = reinterpret_cast<VisitGroups*>(plan.state + 1);
    plan.segments = reinterpret_cast<Segment*>(plan.groups + 1);
    plan.terms = reinterpret_cast<int*>(plan.segments + num_local_experts);
  }
  plan.visits = at<Visit>(lists);
  Visit* end = plan.visits + num_visits;
  if (by_expert) {
    plan.visits_by_first = end;
    plan.visits_by_last = end + num_rows;
    end += 2 * int64_t{num_rows};
  }
  plan.route_rows = reinterpret_cast<int*>(end);
  plan.route_ids = plan.route_rows + num_routes;
  plan.num_tokens = num_tokens;
  plan.top_k = top_k;
  plan.num_local_experts = num_local_experts;
  plan.num_rows = num_rows;
  plan.alignment = alignment;
  return plan;
}

Routing routing_of(const RoutingFields& fields) {
  const auto [ids, ids_are_int64, weights, tokens_per_expert, offsets, loads, records,
              record_words] = fields;
  return {at<void>(ids),
          ids_are_int64,
          at<float>(weights),
          at<int64_t>(tokens_per_expert),
          at<int>(offsets),
          at<int64_t>(loads),
          {at<int>(records), record_words}};
}

Packing packing_of(const PackingFields& fields) {
  const auto [room, exponents, ranges, totals] = fields;
  return {room, exponents, at<int64_t>(ranges), at<int>(totals)};
}

Output output_of(const OutputFields& fields) {
  const auto& [rows, weights, scales, zeroes_tail, packing] = fields;
  return {at<char>(rows), at<float>(weights), at<float>(scales), zeroes_tail,
          packing ? packing_of(*packing) : Packing{}};
}

WindowTable area_of(const AreaFields& fields) {
  const auto [base, stride] = fields;
  return {at<char>(base), stride};
}

Ledger ledger_of(const LedgerFields& fields) {
  const auto [board, num_calls, totals, verdict] = fields;
  return {at<Board>(board), at<uint64_t>(num_calls), at<Counters>(totals), at<PlanState>(verdict)};
}

Settings settings_of(const SettingsFields& fields, bool blocking) {
  const auto& [header, num_sms, use_tma, timeout, counters, meets] = fields;
  return {num_sms, use_tma, timeout, counters, meets, blocking};
}

// All but its plan and channel.
Operation operation_of(const SettingsFields& settings, int steps = 0, Address saved_sequence = 0,
                       uint64_t report_id = 0) {
  const std::string& header = std::get<0>(settings);
  if (header.size() != sizeof(Header)) throw std::invalid_argument("not a header");
  Operation op = {};
  std::memcpy(&op.header, header.data(), sizeof(Header));
  op.report_id = report_id;
  op.steps = steps;
  op.saved_sequence = at<uint64_t>(saved_sequence);
  return op;
}

void dispatch(Launcher& launcher, const DispatchFields& fields, const SettingsFields& settings,
              Address stream, bool blocking, int steps, Address saved_sequence,
              uint64_t report_id) {
  const auto& [plan, routing, x, output, may_overflow, landed, planning_sms, staged] = fields;
  Operation op = operation_of(settings, steps, saved_sequence, report_id);
  op.plan = plan_of(plan);
  launcher.dispatch(settings_of(settings, blocking), stream,
                    {op, routing ? routing_of(*routing) : Routing{}, routing.has_value(),
                     at<char>(x), staged ? area_of(*staged) : WindowTable{}, output_of(output),
                     may_overflow, at<uint32_t>(landed), planning_sms});
}

void combine(Launcher& launcher, const CombineFields& fields, const SettingsFields& settings,
             Address stream, bool blocking, int steps, Address saved_sequence, uint64_t report_id) {
  const auto& [plan, rows, weights, y, has_values, values, route_values, by_route, route_weights,
               finished, summing_sms] = fields;
  Operation op = operation_of(settings, steps, saved_sequence, report_id);
  op.plan = plan_of(plan);
  launcher.combine(settings_of(settings, blocking), stream,
                   {op, at<char>(rows), at<float>(weights), at<char>(y), has_values,
                    at<float>(values), at<float>(route_values), by_route, at<float>(route_weights),
                    at<uint32_t>(finished), summing_sms});
}

void forwarding(Launcher& launcher, const ForwardingFields& fields, const SettingsFields& settings,
                Address stream) {
  const auto& [plan, step, input, index, output, own_rows, own_begin, own_end, values, slots,
               route_values, values_top_k] = fields;
  Operation op = operation_of(settings);
  op.plan = plan_of(plan);
  launcher.forwarding(
      settings_of(settings, true), stream, step,
      {op, at<char>(input), at<int>(index), at<char>(output), at<char>(own_rows), own_begin,
       own_end, at<float>(values), at<int>(slots), at<float>(route_values), values_top_k});
}

void post_opening(Launcher& launcher, const PostFields& fields, const SettingsFields& settings,
                  Address stream) {
  const auto& [plan, ledger, given, is_pending, reports, report_words, messages, num_nodes, words] =
      fields;
  if (given.size() != Opening::kGivenWords) throw std::invalid_argument("not an opening");
  PostArgs args = {operation_of(settings),
                   ledger_of(ledger),
                   {},
                   at<bool>(is_pending),
                   at<int64_t>(reports),
                   report_words,
                   at<int64_t>(messages),
                   num_nodes,
                   words};
  args.op.plan = plan_of(plan);
  std::copy(given.begin(), given.end(), args.given);
  launcher.opening(settings_of(settings, true), stream, args);
}

void gather_openings(Launcher& launcher, const GatherFields& fields, const SettingsFields& settings,
                     Address stream) {
  const auto& [ledger, relayed, relays, num_nodes, words, landing, heard, rank, is_pending,
               pending_headers] = fields;
  launcher.opening(
      settings_of(settings, true), stream,
      GatherArgs{operation_of(settings), ledger_of(ledger), at<int64_t>(relayed),
                 at<int64_t>(relays), num_nodes, words, area_of(landing), at<int64_t>(heard), rank,
                 at<bool>(is_pending), at<Header>(pending_headers)});
}

void close_call(Launcher& launcher, const CloseFields& fields, const SettingsFields& settings,
                Address stream) {
  const auto& [plan, ledger, calls, network_bytes, output, y, route_values] = fields;
  Operation op = operation_of(settings);
  op.plan = plan_of(plan);
  launcher.opening(settings_of(settings, true), stream,
                   CloseArgs{op, ledger_of(ledger), calls, network_bytes, output_of(output),
                             at<char>(y), at<float>(route_values)});
}

LentPart part_of(const LentPartFields& fields) {
  const auto [own, distances, slots, bytes, offset, dtype] = fields;
  return {at<char>(own), at<int64_t>(distances),   at<char>(slots), bytes,
          offset,        static_cast<DType>(dtype)};
}

void lend(Launcher& launcher, const LendingFields& fields, const SettingsFields& settings,
          Address stream, bool blocking, int steps, uint64_t report_id) {
  const auto& [repays, table, num_slots, num_local_experts, failed, parts, unload_blocks] = fields;
  if (parts.size() > kMaxLentParts) throw std::invalid_argument("too many parts of an expert");
  LendingArgs args = {operation_of(settings, steps, 0, report_id),
                      repays,
                      at<int>(table),
                      num_slots,
                      num_local_experts,
                      at<int>(failed)};
  for (const LentPartFields& part : parts) args.parts[args.num_parts++] = part_of(part);
  launcher.lend(settings_of(settings, blocking), stream, args, unload_blocks);
}

void combine_weight_grad(Launcher& launcher, const WeightGradFields& fields, Address stream) {
  const auto& [plan, dtype, row_bytes, grad, rows, weights, dots] = fields;
  launcher.combine_weight_grad(stream, static_cast<DType>(dtype),
                               {plan_of(plan), row_bytes, at<char>(grad), at<char>(rows),
                                at<float>(weights), at<float>(dots)});
}

void find_origins(const PlanFields& plan, bool low_latency, int num_ranks, int rank,
                  Address origins, int device, Address stream) {
  deep_ep::launch(
      deep_ep::OriginsArgs{plan_of(plan), low_latency, num_ranks, rank, at<int>(origins)}, device,
      stream);
}

void bind_mapping(py::module_& m) {
  py::register_exception<OutOfMemory>(m, "OutOfMemory", PyExc_RuntimeError);
  py::enum_<Sharing>(m, "Sharing")
      .value("NONE", Sharing::kNone)
      .value("FILE_DESCRIPTOR", Sharing::kFileDescriptor)
      .value("FABRIC", Sharing::kFabric);
  py::class_<Mapping>(m, "Mapping")
      .def(py::init<int, int, int, size_t, Sharing>())
      .def("export_file_descriptor", &Mapping::export_file_descriptor)
      .def("export_fabric_handle",
           [](const Mapping& self) { return py::bytes(self.export_fabric_handle()); })
      .def("map_file_descriptor", &Mapping::map_file_descriptor, WithoutGil())
      .def("map_fabric_handle", &Mapping::map_fabric_handle, WithoutGil())
      .def("release", &Mapping::release, WithoutGil())
      .def_property_readonly("address", &Mapping::address)
      .def_property_readonly("block_bytes", &Mapping::block_bytes);
}

void bind_arguments(py::module_& m) {
  m.def("fp8_wire_bytes", [](int64_t hidden) {
    Header header = {};
    header.hidden = hidden;
    header.encoding = kFp8;
    return header.wire_bytes();
  });
  m.def("state_words", state_words);
  m.def("list_words", list_words);
  py::enum_<ForwardingStep>(m, "ForwardingStep").value("PACK", kPack).value("SUM", kSum);
  py::class_<Report>(m, "Report")
      .def_property_readonly("must_grow", [](const Report& r) { return r.verdict == kGrowWindow; })
      .def_property_readonly("proceeds", [](const Report& r) { return r.verdict == kProceed; })
      .def_property_readonly("finds_unraised",
                             [](const Report& r) { return r.verdict == kUnraised; })
      .def_readonly("num_rows", &Report::num_rows)
      .def_readonly("num_visits", &Report::num_visits)
      .def_readonly("num_routes", &Report::num_routes)
      .def_readonly("max_window_bytes", &Report::max_window_bytes)
      .def_readonly("max_tokens", &Report::max_tokens)
      .def_readonly("max_slots", &Report::max_slots)
      .def_readonly("max_routes", &Report::max_routes)
      .def("copy_counts", [](const Report& r, Address counts, int num_local_experts) {
        std::memcpy(at<void>(counts), r.tokens_per_expert, num_local_experts * sizeof(int64_t));
      });
}

// A launch can block on a full queue, so it lets go of the GIL.
void bind_launcher(py::module_& m) {
  py::class_<Launcher>(m, "Launcher")
      .def(py::init<bool, int, Address, int, int, Address, int64_t, Address>())
      .def("set_window", &Launcher::set_window, WithoutGil())
      .def("dispatch", dispatch, WithoutGil())
      .def("combine", combine, WithoutGil())
      .def("forwarding", forwarding, WithoutGil())
      .def("post_opening", post_opening, WithoutGil())
      .def("gather_openings", gather_openings, WithoutGil())
      .def("close_call", close_call, WithoutGil())
      .def("lend", lend, WithoutGil())
      .def("combine_weight_grad", combine_weight_grad, WithoutGil())
      .def("mark_end", &Launcher::mark_end, WithoutGil())
      .def("set_probe", &Launcher::set_probe)
      .def("abort", &Launcher::abort)
      .def("leave", &Launcher::leave, WithoutGil())
      .def("was_captured", &Launcher::was_captured)
      .def("join", &Launcher::join, WithoutGil())
      .def("num_launches", &Launcher::num_launches)
      .def("is_idle", &Launcher::is_idle)
      .def("wait_for_report", &Launcher::wait_for_report, WithoutGil())
      .def("report", &Launcher::report, py::return_value_policy::reference)
      .def("take_stall",
           [](Launcher& self) -> std::optional<std::tuple<uint64_t, std::vector<int>>> {
             if (const auto stall = self.take_stall()) return {{stall->sequence, stall->missing}};
             return std::nullopt;
           })
      .def("missing_ranks", &Launcher::missing_ranks)
      .def(
          "read_traces",
          [](Launcher& self, double seconds) {
            const Absence absence = self.read_traces(seconds);
            std::vector<std::tuple<uint64_t, int64_t, uint64_t, bool>> traces;
            for (const Trace& t : absence.traces) {
              traces.emplace_back(t.opened, t.opened_operation, t.sent, t.has_quit);
            }
            return std::tuple(absence.sequence, absence.operation, traces);
          },
          WithoutGil())
      .def("take_error", [](Launcher& self) -> std::optional<py::bytes> {
        if (const auto headers = self.take_error()) return py::bytes(*headers);
        return std::nullopt;
      });
}

}  // namespace
}  // namespace ep

PYBIND11_MODULE(_C, m) {
  m.attr("MAX_RANKS") = ep::kMaxRanks;
  m.attr("MAX_EXPERTS") = ep::kMaxExperts;
  m.attr("MAX_PUSHED_EXPERTS") = ep::kMaxPushedExperts;
  m.attr("NUM_SLOTS") = ep::kNumSlots;
  m.attr("CONTROL_BYTES") = sizeof(ep::Control);
  m.attr("MAILBOX_BYTES") = ep::kTracesOffset + ep::kTracesBytes;
  m.attr("LIST_BYTES_PER_ROUTE") = sizeof(ep::SentRoute) + sizeof(int);
  m.attr("PUSHED_BYTES_PER_ROUTE") = sizeof(ep::PushedRoute);
  m.attr("FAILED_WORD") = offsetof(ep::PlanState, failed) / 4;
  m.attr("SEND") = static_cast<int>(ep::kSend);
  m.attr("RECEIVE") = static_cast<int>(ep::kReceive);
  m.def("load_kernels", ep::load_kernels);
  m.def("create_urgent_stream", ep::create_urgent_stream);
  m.def("drain", [](int device) {
    return py::cpp_function([done = ep::drain(device).share()] {
      return done.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
  });
  m.def("launch_count", ep::launch_count);
  m.def("add_clock", ep::add_clock, ep::WithoutGil());
  m.def("find_origins", ep::find_origins, ep::WithoutGil());
  ep::deep_ep::bind(m);
  ep::experts::bind(m);
  ep::forwarding::bind(m);
  ep::network::bind(m);
  ep::bind_mapping(m);
  ep::bind_arguments(m);
  ep::bind_launcher(m);
}
