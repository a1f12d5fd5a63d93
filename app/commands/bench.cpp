#include "app/command.hpp"
#include "base/failure.hpp"
#include "diagnostics/throughput.hpp"
#include "dscheckpoint/limits.hpp"

#include <algorithm>

namespace dscheckpoint::cli {
namespace {

using diagnostics::Throughput;

constexpr const char* bench_details = R"(
Writes, syncs and reads a temporary file in DIR, without checksums or compression. It takes the
options of DeepSpeed's aio test, spelled with - or _. DIR is needless when the files are named.

Examples:
  dscheckpoint bench /mnt/nvme --tune
  dscheckpoint bench --read_file big.bin --block_size 4M --queue_depth 64 --loops 3
)";

std::string flags_for(const IoOptions& settings) {
  return text("--block-size {}K --queue-depth {} --threads {}", settings.block_size_bytes >> 10U,
              settings.queue_depth, settings.threads);
}

std::string rates_of(const Throughput& result) {
  const auto rate = [](const char* verb, std::uint64_t bytes, double seconds) {
    return bytes == 0 ? "" : text("{} {:>12}   ", verb, rate_text(bytes, seconds));
  };
  return rate("write", result.written_bytes, result.write_seconds) +
         rate("read", result.read_bytes, result.read_seconds) + flags_for(result.settings);
}

void write_throughput(json::Writer& out, const Throughput& result) {
  out.begin_object().key("block_size").whole(result.settings.block_size_bytes);
  out.key("queue_depth").whole(result.settings.queue_depth);
  out.key("threads").whole(result.settings.threads);
  out.key("written_bytes")
      .whole(result.written_bytes)
      .key("write_seconds")
      .real(result.write_seconds);
  out.key("read_bytes").whole(result.read_bytes).key("read_seconds").real(result.read_seconds);
  out.end_object();
}

class Bench final : public Command {
public:
  void declare(Syntax& syntax) override {
    syntax.operand_list("DIR", 0, 1);
    syntax.details = bench_details;
    syntax.flag("--tune", "Try several settings and print the best", tune_);
    syntax.value("--read-file", "FILE", "Read this file; write only if that is asked for too",
                 [this](const std::string& path) { workload_.read_file = from_utf8(path); });
    syntax.value("--write-file", "FILE", "Write this file, and keep it",
                 [this](const std::string& path) { workload_.write_file = from_utf8(path); });
    syntax.flag("--overwrite", "Replace --write-file if it exists", workload_.overwrite);
    syntax.size("--write-size", "Bytes to write (1G; 512M when tuning)", workload_.write_bytes);
    syntax.count("--loops", "Repeat, and report the median (1)", workload_.loops);
    syntax.flag("--validate", "Check the bytes afterwards, untimed", workload_.validate);
    syntax.count("--io-parallel", "Multiply the worker threads by this", io_parallel_);
    syntax.flag("--overlap-events", "Refill the queue as it drains (the default)", overlap_);
    syntax.flag("--gpu", "Write from and read to the memory of the first GPU", workload_.gpu);
    syntax.flag("--use-accelerator-pin-memory", "Pin the buffers (--gpu always does)", pin_);
  }

  void run(const std::vector<std::string>& operands, const IoOptions& io, Report& report) override {
    const bool names_files = !workload_.write_file.empty() ||
                             (!workload_.read_file.empty() && workload_.write_bytes == 0);
    if (operands.empty() && !names_files) refuse("name a DIR to measure, or the files to use");
    if (!operands.empty()) workload_.folder = from_utf8(operands.front());
    if (overlap_ && !io.overlap) refuse("--overlap-events and --lock-step are opposites");
    check_limit("--io-parallel", io_parallel_, limits::max_threads);
    check_limit("the thread count", io.threads, limits::max_threads);
    IoOptions settings = io;
    if (io_parallel_ != 0) settings.threads = std::max(io.threads, 1U) * io_parallel_;

    json::Writer results;
    results.begin_array();
    const auto show = [&](const Throughput& result) {
      report.add_statistics(result.statistics);
      report.line(rates_of(result));
      write_throughput(results, result);
    };
    if (tune_) {
      const Throughput best = diagnostics::tune(workload_, settings, show);
      report.line("best: " + flags_for(best.settings));
      json::Writer out;
      write_throughput(out, best);
      report.field("best", std::move(out));
    } else {
      show(diagnostics::measure(workload_, settings));
    }
    results.end_array();
    report.field("results", std::move(results));
  }

private:
  diagnostics::Workload workload_;
  unsigned io_parallel_ = 0;
  bool tune_ = false;
  bool overlap_ = false;
  bool pin_ = false;
};

} // namespace

std::unique_ptr<Command> bench_command() { return std::make_unique<Bench>(); }

} // namespace dscheckpoint::cli
