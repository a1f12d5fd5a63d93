// One line on stderr that is redrawn in place. It draws nothing unless stderr is a terminal.
#pragma once

#include "dscheckpoint/options.hpp"

#include <chrono>

namespace dscheckpoint::cli {

class ProgressBar {
public:
  void show(const Progress& progress);
  // Erases the line, so that other output can follow. The next show() starts a new measurement.
  void clear();

private:
  using Clock = std::chrono::steady_clock;

  void draw(std::string line);

  std::string phase_;
  Clock::time_point started_;
  Clock::time_point drawn_;
  std::uint64_t bytes_at_start_ = 0;
  std::size_t width_ = 0; // of what is on the screen
};

// "1.20 GiB/s"
std::string rate_text(std::uint64_t bytes, double seconds);

} // namespace dscheckpoint::cli
