// The page that verify --report writes. It needs no other file, and no network.
#pragma once

#include "aio/context.hpp"
#include "app/run_chart.hpp"

namespace dscheckpoint::cli {

class HtmlReport {
public:
  // Refuses a path that holds anything but such a page, or lies in no folder.
  HtmlReport(const std::filesystem::path& path, const std::vector<std::string>& roots);

  void add(const Verdict& verdict);
  void write(); // durably, and whole or not at all

private:
  [[nodiscard]] std::string damage_maps(const Verdict& verdict);
  [[nodiscard]] std::string summary() const;

  aio::Context context_{{}};
  aio::Path path_;
  std::string title_;
  std::string rows_;
  std::string findings_;
  std::uint64_t count_ = 0;
  std::uint64_t size_bytes_ = 0;
  std::map<std::string_view, std::uint64_t> counts_; // by status
  RunCharts charts_;
};

} // namespace dscheckpoint::cli
