// For the page of verify: the size and the status of each step of a run.
#pragma once

#include "dscheckpoint/audit.hpp"

namespace dscheckpoint::cli {

class RunCharts {
public:
  void add(const Verdict& verdict); // if it is a step's folder, or lies directly in one
  [[nodiscard]] std::string html() const;

private:
  struct Step {
    std::uint64_t size_bytes = 0;
    bool has_fault = false;
    bool is_nonfinite = false;
    bool was_scanned = false;
  };
  using Steps = std::map<std::uint64_t, Step>;

  static std::string chart(const Steps& steps);

  std::map<std::filesystem::path, Steps> runs_;
};

} // namespace dscheckpoint::cli
