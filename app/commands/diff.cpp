#include "app/command.hpp"
#include "app/json_fields.hpp"
#include "base/text.hpp"
#include "dscheckpoint/audit.hpp"

#include <algorithm>

namespace dscheckpoint::cli {
namespace {

constexpr const char* diff_details = R"(
A and B are checkpoints, or anything else that inspect takes. Only tensors are compared,
unless you give --values. Exits 0 if they have the same names, dtypes, shapes and bits,
and 1 if they do not.

Examples:
  dscheckpoint diff step-100.ckpt step-200.ckpt
  dscheckpoint diff model.pt model.ckpt --only 'layers.0.*'
)";

template <class Difference> std::string_view change_of(const Difference& entry) {
  if (!entry.before) return "added";
  return entry.after ? "changed" : "removed";
}

std::string type_text(const std::optional<TensorType>& type) {
  return type ? text("{} {}", to_string(type->dtype), shape_text(type->shape)) : "";
}

std::string elements_text(const ElementDifference& elements) {
  if (elements.changed_count == 0) return "equal values";
  std::string out =
      text("{} of {} changed", elements.changed_count, counted(elements.element_count, "element"));
  if (elements.nonfinite_count > 0) {
    out += text(", {} to or from NaN or Inf", elements.nonfinite_count);
  }
  if (elements.largest_at) {
    return out + text(", largest difference {:.6g} at {}", elements.largest,
                      shape_text(*elements.largest_at));
  }
  return elements.changed_count > elements.nonfinite_count ? out + ", largest difference 0" : out;
}

std::string difference_text(const TensorDifference& entry) {
  const std::string before = type_text(entry.before);
  const std::string after = type_text(entry.after);
  std::string out = text("{}: {}", entry.name, entry.before ? before : after);
  if (entry.before && entry.after && before != after) out += " -> " + after;
  return entry.elements ? out + ", " + elements_text(*entry.elements) : out;
}

std::string difference_text(const ValueDifference& entry) {
  const bool has_both = entry.before && entry.after;
  return text("{}: {}{}{}", entry.name, entry.before.value_or(""), has_both ? " -> " : "",
              entry.after.value_or(""));
}

template <class Difference> void print_all(const std::vector<Difference>& entries, Report& report) {
  for (const Difference& entry : entries) {
    const Tone tone = !entry.before ? Tone::good : entry.after ? Tone::doubtful : Tone::bad;
    report.line("", text("{:<8}", change_of(entry)), tone, difference_text(entry));
  }
}

void write_value_difference(json::Writer& out, const ValueDifference& entry) {
  out.key("name").string(entry.name);
  out.key("change").string(change_of(entry));
  string_or_null(out.key("before"), entry.before.value_or(""));
  string_or_null(out.key("after"), entry.after.value_or(""));
}

void write_type(json::Writer& out, const std::optional<TensorType>& type) {
  if (!type) return static_cast<void>(out.null());
  out.begin_object();
  out.key("dtype").string(to_string(type->dtype));
  out.key("shape").wholes(type->shape);
  out.end_object();
}

void write_elements(json::Writer& out, const std::optional<ElementDifference>& elements) {
  if (!elements) return static_cast<void>(out.null());
  out.begin_object();
  out.key("element_count").whole(elements->element_count);
  out.key("changed_count").whole(elements->changed_count);
  out.key("nonfinite_count").whole(elements->nonfinite_count);
  out.key("largest").real(elements->largest);
  out.key("largest_at");
  elements->largest_at ? out.wholes(*elements->largest_at) : out.null();
  out.end_object();
}

void write_difference(json::Writer& out, const TensorDifference& entry) {
  out.key("name").string(entry.name);
  out.key("change").string(change_of(entry));
  write_type(out.key("before"), entry.before);
  write_type(out.key("after"), entry.after);
  write_elements(out.key("elements"), entry.elements);
}

std::string totals_text(const DiffResult& result) {
  if (result.identical()) return text("identical: {}", counted(result.identical_count, "tensor"));
  const auto count = [&](std::string_view change) {
    return std::ranges::count(result.differences, change, change_of<TensorDifference>);
  };
  std::string out = text("{} changed, {} added, {} removed, {} identical", count("changed"),
                         count("added"), count("removed"), result.identical_count);
  if (!result.value_differences.empty())
    out += text("; {} not the same", counted(result.value_differences.size(), "value"));
  if (result.differences.empty()) return out;
  const auto largest = [](const TensorDifference& entry) {
    return entry.elements ? entry.elements->largest : 0;
  };
  const TensorDifference& worst = *std::ranges::max_element(result.differences, {}, largest);
  if (largest(worst) > 0)
    out += text("; largest difference {:.6g} in {}", largest(worst), worst.name);
  return out;
}

class Diff final : public Command {
public:
  void declare(Syntax& syntax) override {
    syntax.operand_list("A B", 2, 2);
    syntax.details = diff_details;
    syntax.value("--only", "GLOB", "Only these tensors; may be repeated",
                 [this](const std::string& glob) { options_.only.push_back(glob); });
    syntax.flag("--values", "Also compare plain values, such as the epoch", options_.values);
  }

  void run(const std::vector<std::string>& operands, const IoOptions& io, Report& report) override {
    report.field("before", operands[0]);
    report.field("after", operands[1]);
    options_.io = io;
    const DiffResult result = diff(from_utf8(operands[0]), from_utf8(operands[1]), options_);
    report.add_statistics(result.statistics);
    report.field("identical_count", result.identical_count);
    if (report.json) report.field("differences", objects(result.differences, write_difference));
    if (options_.values)
      report.field("value_differences", objects(result.value_differences, write_value_difference));
    print_all(result.differences, report);
    print_all(result.value_differences, report);
    report.line(totals_text(result));
    if (result.identical()) return;
    const std::string values =
        options_.values ? " and " + counted(result.value_differences.size(), "value") : "";
    const Fault fault{.kind = ErrorKind::flagged,
                      .cause = text("{} and {} differ in {}{}", operands[0], operands[1],
                                    counted(result.differences.size(), "tensor"), values)};
    report.add_faults({&fault, 1});
  }

private:
  DiffOptions options_;
};

} // namespace

std::unique_ptr<Command> diff_command() { return std::make_unique<Diff>(); }

} // namespace dscheckpoint::cli
