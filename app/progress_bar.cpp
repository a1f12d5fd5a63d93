#include "app/progress_bar.hpp"

#include "app/console.hpp"
#include "base/text.hpp"

#include <algorithm>
#include <cmath>

namespace dscheckpoint::cli {
namespace {

namespace console = aio::console;

constexpr std::chrono::milliseconds redraw_interval{100};
constexpr std::size_t shortest_bar = 10;
constexpr std::size_t longest_bar = 30;
// Room for the text around the bar at its widest, so that the bar keeps its length.
constexpr std::size_t text_columns = 64;

std::string duration_text(double seconds) {
  constexpr double longest = 100 * 3600 - 1;
  const auto whole = static_cast<unsigned>(std::ceil(std::min(seconds, longest)));
  if (whole < 3600) return text("{}:{:02}", whole / 60, whole % 60);
  return text("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

std::string bar_text(double fraction, std::size_t columns) {
  if (columns < text_columns + shortest_bar) return {};
  const std::size_t length = std::min(columns - text_columns, longest_bar);
  const auto filled = static_cast<std::size_t>(fraction * static_cast<double>(length));
  return text(" [{}{}]", std::string(filled, '#'), std::string(length - filled, '.'));
}

} // namespace

std::string rate_text(std::uint64_t bytes, double seconds) {
  const double per_second = static_cast<double>(bytes) / std::max(seconds, 1e-3);
  return human_size(static_cast<std::uint64_t>(std::min(per_second, 1e18))) + "/s";
}

void ProgressBar::show(const Progress& progress) {
  const unsigned columns = console::terminal_columns(console::Output::messages);
  if (columns == 0 || progress.bytes_total == 0) return;
  const Clock::time_point now = Clock::now();
  const std::uint64_t done = std::min(progress.bytes_done, progress.bytes_total);
  if (progress.phase != phase_ || done < bytes_at_start_) {
    phase_ = progress.phase;
    started_ = now;
    bytes_at_start_ = done;
  } else if (now - drawn_ < redraw_interval && done < progress.bytes_total) {
    return;
  }
  drawn_ = now;

  const double fraction = static_cast<double>(done) / static_cast<double>(progress.bytes_total);
  std::string line = text("{}{} {:3}%  {} of {}", phase_, bar_text(fraction, columns),
                          static_cast<unsigned>(100 * fraction), human_size(done),
                          human_size(progress.bytes_total));
  if (const std::uint64_t moved = done - bytes_at_start_; moved > 0) {
    const double seconds = std::chrono::duration<double>(now - started_).count();
    const double share_left =
        static_cast<double>(progress.bytes_total - done) / static_cast<double>(moved);
    line += text("  {}  {} left", rate_text(moved, seconds), duration_text(seconds * share_left));
  }
  // Writing the last column would wrap the line, and a carriage return cannot go back up.
  draw(line.substr(0, columns - 1));
}

void ProgressBar::clear() {
  if (width_ != 0) draw("");
  phase_.clear();
}

void ProgressBar::draw(std::string line) {
  const std::size_t width = line.size();
  line.resize(std::max(width, width_), ' ');
  width_ = width;
  // A terminal that has gone away is no reason to give up the work.
  static_cast<void>(console::write(console::Output::messages, "\r" + line + "\r"));
}

} // namespace dscheckpoint::cli
