#include "checkpoint/run/step_index.hpp"

#include "base/failure.hpp"
#include "format/json.hpp"
#include "format/manifest.hpp"

#include <bit>

namespace dscheckpoint::checkpoint {
namespace {

Step hint_from(const json::Value& entry, const RunFolder& folder) {
  Step step{{.step = entry.at("step").whole(), .status = StepStatus::complete, .owned = true}};
  step.path = folder.path_of(step.step);
  step.name = folder.naming().name_of(step.step);
  step.of_this_run = step.is_hint = true;
  step.sequence = entry.at("sequence").whole();
  step.launch = entry.at("launch").string();
  step.created = entry.at("created").string();
  if (const auto bits = entry.find("metric")) step.metric = std::bit_cast<double>(bits->whole());
  if (const auto pruned = entry.find("pruned")) {
    for (const json::Value& each : pruned->elements()) step.pruned.emplace_back(each.string());
  }
  return step;
}

} // namespace

std::map<std::uint64_t, Step> read_index(aio::Context& context, const RunFolder& folder,
                                         const RunFolder::Names& names) {
  if (names.indexes.empty()) return {};
  const std::string source =
      store::read_manifest_text(context, folder.root() / names.indexes.back());
  if (!format::matches_stamp(source)) return {};
  std::map<std::uint64_t, Step> hints;
  const json::Document document(source);
  for (const json::Value& entry : document.root().at("steps").elements()) {
    hints.emplace(entry.at("step").whole(), hint_from(entry, folder));
  }
  return hints;
}

void write_index(aio::Context& context, const RunFolder& folder, RunFolder::Names& names,
                 std::vector<const Step*> steps) {
  constexpr std::size_t fewest_steps = 4;
  std::erase_if(steps, [](const Step* step) { return !step->is_own_and_complete(); });
  if (folder.root().is_local() || steps.size() < fewest_steps) return;
  steps.pop_back(); // every reader needs the lineage of the latest step
  json::Writer out;
  out.begin_array();
  for (const Step* step : steps) {
    out.begin_object().key("step").whole(step->step).key("sequence").whole(step->sequence);
    out.key("launch").string(step->launch).key("created").string(step->created);
    if (step->metric) out.key("metric").whole(std::bit_cast<std::uint64_t>(*step->metric));
    if (!step->pruned.empty()) out.key("pruned").strings(step->pruned);
    out.end_object();
  }
  const std::string encoded =
      format::stamp_manifest(text("\"steps\":{}}}\n", out.end_array().take()));
  const std::string name = folder.next_name("index", names.indexes);
  const std::unique_ptr<store::Store> root = store::open(context, folder.root());
  const auto object = root->create(name, {});
  object->append(std::as_bytes(std::span(encoded)));
  object->finish();
  for (const std::string& old : std::exchange(names.indexes, {name})) root->remove(old);
}

void remove_index(aio::Context& context, const RunFolder& folder, RunFolder::Names& names) {
  const std::unique_ptr<store::Store> root = store::open(context, folder.root());
  for (const std::string& name : names.indexes) {
    root->remove(name);
    if (root->status(name)) {
      fail(ErrorKind::io, text("the index of {} could not be removed", to_utf8(folder.root())));
    }
  }
  names.indexes.clear();
}

} // namespace dscheckpoint::checkpoint
