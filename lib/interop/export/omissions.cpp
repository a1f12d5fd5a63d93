#include "interop/export/omissions.hpp"

#include "base/text.hpp"
#include "checkpoint/read/pattern_set.hpp"
#include "format/placeholder.hpp"
#include "format/state/plain_values.hpp"

namespace dscheckpoint::interop {
namespace {

// The first `depth` parts of a dotted name. An index into a list ends it early, unless it is first.
std::string shortened(const std::string& name, std::size_t depth) {
  std::size_t end = name.find('.');
  for (std::size_t parts = 1; parts < depth && end != name.npos; ++parts) {
    const std::size_t next = name.find('.', end + 1);
    if (name.find_first_not_of("0123456789", end + 1) == next) break;
    end = next;
  }
  return name.substr(0, end);
}

// Shortens the names under each top-level key until they are few, so that a key with many values
// does not crowd out the others.
std::set<std::string> summary_of(const std::vector<std::string>& names) {
  constexpr std::size_t most_for_one_key = 3;
  constexpr std::size_t deepest = 4;
  std::map<std::string, std::vector<const std::string*>> by_key;
  for (const std::string& name : names) by_key[shortened(name, 1)].push_back(&name);
  std::set<std::string> summary;
  for (const auto& [key, members] : by_key) {
    std::set<std::string> short_names;
    for (std::size_t depth = deepest; short_names.empty(); --depth) {
      for (const std::string* name : members) short_names.insert(shortened(*name, depth));
      if (short_names.size() > most_for_one_key) short_names.clear();
    }
    summary.merge(short_names);
  }
  return summary;
}

} // namespace

std::string listed(const std::set<std::string>& names) {
  constexpr std::size_t most_names_listed = 16;
  std::string out;
  std::size_t count = 0;
  for (const std::string& name : names) {
    if (count == most_names_listed) return text("{} and {} more", out, names.size() - count);
    out += (count++ == 0 ? "" : ", ") + quote(name);
  }
  return out;
}

void leave_out_placeholders(const TensorSet& source, ExportPlan& plan) {
  if (source.manifest().state.empty()) return; // the files are then all that was saved
  std::set<std::string> placeholders;
  for (const OutputFile& file : plan.files) {
    if (file.saved == nullptr || !format::has_placeholder_size(file.size_bytes)) continue;
    std::string content(file.size_bytes, '\0');
    const Target target(content.data(), content.size());
    const Wanted wanted{file.saved, nullptr, &target, 0};
    source.load({&wanted, 1}, std::nullopt);
    if (format::placeholder_text.starts_with(content)) placeholders.insert(file.path);
  }
  if (placeholders.empty()) return;
  std::erase_if(plan.files,
                [&](const OutputFile& file) { return placeholders.contains(file.path); });
  plan.warnings.push_back(
      text("left out {}, which the checkpoint holds as state and not as files, so training cannot "
           "resume from the output. To move a checkpoint whole, use `dscheckpoint copy`, and for "
           "the framework's own files `dscheckpoint convert --native`",
           listed(placeholders)));
}

void warn_of_plain_values(const Manifest& manifest, const std::vector<std::string>& only,
                          ExportPlan& plan) {
  checkpoint::PatternSet patterns(only);
  std::vector<std::string> names;
  for (auto& [name, value] : state::plain_values(manifest.state)) {
    if (value == "{}" || value == "[]") continue;
    if (patterns.empty() || patterns.match(name)) names.push_back(std::move(name));
  }
  if (names.empty()) return;
  plan.warnings.push_back(
      text("left out {} of the state, as only tensors and files are written: {}",
           counted(names.size(), "plain value"), listed(summary_of(names))));
}

} // namespace dscheckpoint::interop
