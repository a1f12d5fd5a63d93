#include "app/run_chart.hpp"

#include "app/html_text.hpp"

#include <algorithm>
#include <charconv>

namespace dscheckpoint::cli {
namespace {

std::optional<std::uint64_t> step_of(const std::filesystem::path& folder) {
  const std::string name = to_utf8(folder.filename());
  for (const std::string_view prefix : {"step-", "checkpoint-", "global_step"}) {
    if (!name.starts_with(prefix)) continue;
    std::uint64_t step = 0;
    const char* end = name.data() + name.size();
    const auto parsed = std::from_chars(name.data() + prefix.size(), end, step);
    if (parsed.ec == std::errc() && parsed.ptr == end) return step;
  }
  return std::nullopt;
}

} // namespace

void RunCharts::add(const Verdict& verdict) {
  const std::filesystem::path folder =
      step_of(verdict.path) ? verdict.path : verdict.path.parent_path();
  const std::optional<std::uint64_t> number = step_of(folder);
  if (!number) return;
  Step& step = runs_[folder.parent_path()][*number];
  step.size_bytes += verdict.size_bytes;
  step.has_fault =
      step.has_fault || std::ranges::any_of(verdict.report.faults, [](const Fault& fault) {
        return fault.kind != ErrorKind::flagged;
      });
  step.was_scanned = step.was_scanned || verdict.nonfinite;
  step.is_nonfinite = step.is_nonfinite || (verdict.nonfinite && !verdict.nonfinite->empty());
}

std::string RunCharts::chart(const Steps& steps) {
  constexpr double left = 80;
  constexpr double width = 800;
  constexpr double base = 150;
  constexpr double height = 130;
  constexpr std::size_t most_labels = 12;
  std::uint64_t largest = 1;
  for (const auto& step : steps) largest = std::max(largest, step.second.size_bytes);
  const double pitch = width / static_cast<double>(steps.size());
  const double bar = std::min(0.8 * pitch, 48.0);
  std::string out = text(
      R"(<svg class="chart" viewBox="0 0 900 175" role="img" aria-label="The size of each step">)"
      R"(<path class="axis" d="M{0} {1}h{2}M{0} {3}h{2}"/><text class="end" x="{4}" y="{5}">{6}</text>)"
      R"(<text class="end" x="{4}" y="{1}">0</text>)",
      left, base, width, base - height, left - 8, base - height + 4, human_size(largest));
  std::size_t index = 0;
  for (const auto& [number, step] : steps) {
    const double middle = left + (static_cast<double>(index) + 0.5) * pitch;
    const double own =
        std::max(3.0, height * static_cast<double>(step.size_bytes) / static_cast<double>(largest));
    out += text(
        R"(<rect class="{}" x="{:.2f}" y="{:.2f}" width="{:.2f}" height="{:.2f}"><title>step {}: {}</title></rect>)",
        step.has_fault      ? "bad"
        : step.is_nonfinite ? "doubtful"
                            : "good",
        middle - bar / 2, base - own, bar, own, number, human_size(step.size_bytes));
    if (index++ % (steps.size() / most_labels + 1) != 0) continue;
    out += text(R"(<text x="{:.2f}" y="{}">{}</text>)", middle, base + 18, number);
  }
  return out + "</svg>";
}

std::string RunCharts::html() const {
  std::string out;
  for (const auto& [folder, steps] : runs_) {
    out += text(
        R"(<section class="run"><h2>Run {}</h2>{}<p class="key">Size of each step: <b class="good">no fault</b> )"
        R"(<b class="doubtful">NaN or Inf</b> <b class="bad">damaged or incomplete</b></p>)",
        html_text(folder.empty() ? "." : to_utf8(folder)), chart(steps));
    const auto first =
        std::ranges::find_if(steps, [](const auto& step) { return step.second.is_nonfinite; });
    if (first != steps.end()) {
      out += text("<p>The first step with NaN or Inf is <strong>{}</strong>.</p>", first->first);
    } else if (std::ranges::any_of(steps,
                                   [](const auto& step) { return step.second.was_scanned; })) {
      out += "<p>No NaN or Inf was found.</p>";
    }
    out += "</section>\n";
  }
  return out;
}

} // namespace dscheckpoint::cli
